"""Reads sentence pairs from two files with a sentence on each line, or from a TSV."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seqtrain.data.errors import InputError
from seqtrain.data.number_sentences import SPLITS, demo_pairs
from seqtrain.data.text import canonical_text, read_lines


class Pair(NamedTuple):
    source: str
    target: str


def read_pairs(names: str | Sequence[str], source: str | None, target: str | None) -> list[Pair]:
    """Each name is a TSV file, or a prefix that the language codes `source` and `target` complete."""
    pairs = []
    for name in map(str, names if isinstance(names, list | tuple) else [names]):
        path = Path(name).expanduser()
        if name.startswith("demo:") and name.removeprefix("demo:") in SPLITS:
            found = demo_pairs(name.removeprefix("demo:"))
        elif path.suffix.lower() == ".tsv":
            found = _read_table(path)
        else:
            found = _read_files(path, source, target)
        if not found:
            raise InputError(f"{name}: holds no sentences")
        pairs += [Pair(*map(canonical_text, pair)) for pair in found]
    return pairs


def _read_table(path: Path) -> list[tuple[str, str]]:
    pairs = []
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        if (columns := line.count("\t") + 1) != 2:
            raise InputError(f"{path}:{number}: expected a source, a tab and a target, but found {columns} column(s)")
        source, _, target = line.partition("\t")
        pairs.append((source, target))
    return pairs


def _read_files(prefix: Path, source: str | None, target: str | None) -> list[tuple[str, str]]:
    if not source or not target or source == target:
        raise InputError(
            f"{prefix} is not a .tsv file, so it is a prefix: name two languages, as in data.source=de data.target=en"
        )
    paths = [Path(f"{prefix}.{language}") for language in (source, target)]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file; name a .tsv file, or the part of a pair's names before .{source}")
    sources, targets = (list(read_lines(path)) for path in paths)
    if len(sources) != len(targets):
        raise InputError(f"{paths[0]} has {len(sources)} lines, but {paths[1]} has {len(targets)}")
    return list(zip(sources, targets, strict=True))
