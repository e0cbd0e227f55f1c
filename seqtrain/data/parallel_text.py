"""Reads sentence pairs from two files with a sentence on each line, or from a TSV."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seqtrain.data.errors import InputError
from seqtrain.data.files import find_file, format_suffix
from seqtrain.data.number_sentences import SPLITS, demo_pairs
from seqtrain.data.strings import Packed, Strings
from seqtrain.data.tab_separated import is_quoted, split_fields, unquoted
from seqtrain.data.text import canonical_text, line_error, numbered_lines, read_lines


class Pair(NamedTuple):
    source: str
    target: str


class Pairs(Packed[Pair]):
    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.sentences = Strings(sentence for pair in pairs for sentence in pair)

    def __len__(self) -> int:
        return len(self.sentences) // 2

    def _item(self, index: int) -> Pair:
        return Pair(self.sentences[2 * index], self.sentences[2 * index + 1])


def read_pairs(name: str, source: str | None, target: str | None) -> list[Pair]:
    """`name` is a TSV file, or a prefix that the language codes `source` and `target` complete."""
    path = Path(name).expanduser()
    if name.startswith("demo:") and name.removeprefix("demo:") in SPLITS:
        found = demo_pairs(name.removeprefix("demo:"))
    elif format_suffix(path) == ".tsv":
        found = _read_table(path)
    else:
        found = _read_files(path, source, target)
    if not found:
        raise InputError(f"{name}: holds no sentences")
    return [Pair(*map(canonical_text, pair)) for pair in found]


def _read_table(path: Path) -> list[tuple[str, str]]:
    pairs = []
    for number, line in numbered_lines(path):
        if len(fields := split_fields(line, 2)) != 2:
            raise line_error(path, number, f"expected a source, a tab and a target, but found {len(fields)} column(s)")
        pairs.append(fields)
    all_quoted = all(is_quoted(field) for pair in pairs for field in pair)
    return [(unquoted(source, all_quoted), unquoted(target, all_quoted)) for source, target in pairs]


def _read_files(prefix: Path, source: str | None, target: str | None) -> list[tuple[str, str]]:
    if not source or not target:
        raise InputError(
            f"{prefix} is not a .tsv file, so it is a prefix: name two languages, as in data.source=de data.target=en"
        )
    if source == target:
        raise InputError(f"data.source and data.target are both {source}")
    paths = []
    for language in (source, target):
        if not (path := find_file(prefix, f".{language}")):
            raise InputError(
                f"{prefix}.{language}: no such file; name a .tsv file, or the prefix that both files share"
            )
        paths.append(path)
    sources, targets = (list(read_lines(path)) for path in paths)
    if len(sources) != len(targets):
        raise InputError(f"{paths[0]} has {len(sources)} lines, but {paths[1]} has {len(targets)}")
    return list(zip(sources, targets, strict=True))
