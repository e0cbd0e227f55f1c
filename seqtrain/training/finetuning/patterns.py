"""Chooses a model's parts by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from seqtrain.data.errors import InputError

Patterns = str | Sequence[str] | None
"""Each is a shell-style pattern, which covers what it names and all that lies within that."""

_LONGEST_OUTLINE = 150  # characters


def select(setting: str, patterns: Patterns, names: Iterable[str], kind: str = "parameter") -> list[str]:
    """The names that any pattern covers. A pattern that covers none is a mistake in `finetune.<setting>`."""
    names, chosen = list(names), set()
    for pattern in patterns if isinstance(patterns, list | tuple) else [] if patterns is None else [patterns]:
        matches = [name for name in names if fnmatchcase(name, f"{pattern}") or fnmatchcase(name, f"{pattern}.*")]
        if not matches:
            raise InputError(f"finetune.{setting}: {pattern!r} matches no {kind}; there are {outline(names)}")
        chosen.update(matches)
    return [name for name in names if name in chosen]


def outline(names: Iterable[str]) -> str:
    """A short list of patterns: layer numbers become stars, and names lose their ends until few remain."""
    paths = [["*" if part.isdigit() else part for part in name.split(".")] for name in names]
    listed = "none"
    for depth in range(max(map(len, paths), default=0), 0, -1):
        listed = ", ".join(dict.fromkeys(".".join(path[:depth]).removesuffix(".*") for path in paths))
        if len(listed) <= _LONGEST_OUTLINE:
            break
    return listed
