"""The fewest edits that turn a reference into a hypothesis: of words, given lists, or of characters, given strings."""

import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

_MARKS = {"equal": "", "replace": "S", "delete": "D", "insert": "I"}


class ErrorCounts(NamedTuple):
    substitutions: int
    deletions: int
    insertions: int
    length: int
    """Of the reference."""

    @classmethod
    def between(cls, reference: Sequence[str], hypothesis: Sequence[str]) -> "ErrorCounts":
        tags = [edit.tag for edit in Levenshtein.editops(reference, hypothesis)]
        return cls(tags.count("replace"), tags.count("delete"), tags.count("insert"), len(reference))

    @classmethod
    def total(cls, counts: Iterable["ErrorCounts"]) -> "ErrorCounts":
        return cls(*map(sum, zip(*counts, strict=True)))

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    def rates(self, name: str) -> dict[str, float]:
        """The error rate under `name`, and its three parts."""
        parts = {f"{name}_{kind}": getattr(self, kind) for kind in ("substitutions", "deletions", "insertions")}
        return {key: count / self.length for key, count in ({name: self.errors} | parts).items()}

    def __str__(self) -> str:
        return f"{self.errors} of {self.length} wrong (S {self.substitutions}, D {self.deletions}, I {self.insertions})"


def draw_alignment(reference: Sequence[str], hypothesis: Sequence[str]) -> str:
    """Three lines: the reference's words, the hypothesis's below them, and S, D or I below each error."""
    columns = [("ref:", "hyp:", "")]
    for run in Levenshtein.opcodes(reference, hypothesis):
        words = reference[run.src_start : run.src_end], hypothesis[run.dest_start : run.dest_end]
        for said, heard in itertools.zip_longest(*words):
            columns.append((said or "*" * _width(heard), heard or "*" * _width(said), _MARKS[run.tag]))
    padded = [[cell + " " * (max(map(_width, column)) - _width(cell)) for cell in column] for column in columns]
    return "\n".join(" ".join(line).rstrip() for line in zip(*padded, strict=True))


def _width(word: str) -> int:
    """In a terminal's columns."""
    spacing = (character for character in word if unicodedata.category(character) != "Mn")
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)
