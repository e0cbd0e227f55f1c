"""Reads sentence pairs from two files with a sentence on each line, or from a TSV."""

import re
from pathlib import Path
from typing import NamedTuple

from seqtrain.data.errors import InputError
from seqtrain.data.number_sentences import SPLITS, demo_pairs
from seqtrain.data.sources import Sources, source_names
from seqtrain.data.text import canonical_text, read_lines

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Pair(NamedTuple):
    source: str
    target: str


def read_pairs(names: Sources, source: str | None, target: str | None) -> list[Pair]:
    """Each name is a TSV file, or a prefix that the language codes `source` and `target` complete."""
    pairs = []
    for name in source_names(names):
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
        pairs.append((source.strip(), target.strip()))
    all_quoted = all(_QUOTED.fullmatch(field) for pair in pairs for field in pair)
    return [(_unquoted(source, all_quoted), _unquoted(target, all_quoted)) for source, target in pairs]


def _unquoted(field: str, all_quoted: bool) -> str:
    """Undo a spreadsheet's quoting, which doubles inner quotes or wraps every field. Other quotes are text."""
    match = _QUOTED.fullmatch(field)
    return match[1].replace('""', '"') if match and (all_quoted or '"' in match[1]) else field


def _read_files(prefix: Path, source: str | None, target: str | None) -> list[tuple[str, str]]:
    if not source or not target:
        raise InputError(
            f"{prefix} is not a .tsv file, so it is a prefix: name two languages, as in data.source=de data.target=en"
        )
    if source == target:
        raise InputError(f"data.source and data.target are both {source}")
    paths = [Path(f"{prefix}.{language}") for language in (source, target)]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file; name a .tsv file, or the prefix that both files share")
    sources, targets = (list(read_lines(path)) for path in paths)
    if len(sources) != len(targets):
        raise InputError(f"{paths[0]} has {len(sources)} lines, but {paths[1]} has {len(targets)}")
    return list(zip(sources, targets, strict=True))
