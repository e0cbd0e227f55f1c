"""Chooses a model's parts by name."""

import itertools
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
        if not (matches := _covered(f"{pattern}", names)):
            near = _shortened(_nearest(f"{pattern}", names))
            raise InputError(f"finetune.{setting}: {pattern!r} matches no {kind}; there are {near}")
        chosen.update(matches)
    return [name for name in names if name in chosen]


def outline(names: Iterable[str], among: Iterable[str]) -> str:
    """The fewest patterns that cover `names` and none of the others, shortened if they are many."""
    names = list(names)
    mixed = {prefix for other in set(among).difference(names) for prefix in _prefixes(other)}
    parts = dict.fromkeys(next((part for part in _prefixes(name) if part not in mixed), name) for name in names)
    return exact if len(exact := ", ".join(parts)) <= _LONGEST_OUTLINE else f"parts of {_shortened(parts)}"


def _covered(pattern: str, names: list[str]) -> list[str]:
    return [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]


def _nearest(pattern: str, names: list[str]) -> list[str]:
    """What the pattern covers once enough of its end is dropped."""
    return next(filter(None, (_covered(prefix, names) for prefix in reversed(_prefixes(pattern)))), names)


def _prefixes(name: str) -> list[str]:
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def _shortened(names: Iterable[str]) -> str:
    """A short list of patterns: layer numbers become stars, and names lose their ends until few remain."""
    paths = [["*" if part.isdigit() else part for part in name.split(".")] for name in names]
    listed = "none"
    for depth in range(max(map(len, paths), default=0), 0, -1):
        listed = ", ".join(dict.fromkeys(".".join(path[:depth]).removesuffix(".*") for path in paths))
        if len(listed) <= _LONGEST_OUTLINE:
            break
    return listed
