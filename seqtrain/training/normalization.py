"""What is done to references and hypotheses alike before their errors are counted."""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from seqtrain.data.errors import InputError
from seqtrain.data.text import canonical_text

_INNER_APOSTROPHE = re.compile(r"(?<=\w)['\N{RIGHT SINGLE QUOTATION MARK}](?=\w)")


class Normalization(NamedTuple):
    name: str
    description: str
    change: Callable[[str], str]

    def __call__(self, text: str) -> str:
        return canonical_text(self.change(canonical_text(text)))

    def __str__(self) -> str:
        return f"normalization={self.name} ({self.description})"


def _lower_without_punctuation(text: str) -> str:
    return "'".join(
        "".join(" " if unicodedata.category(character).startswith("P") else character for character in part)
        for part in _INNER_APOSTROPHE.split(text.lower())
    )


_NORMALIZATIONS = (
    Normalization("none", "case and punctuation count", str),
    Normalization("lower", "lower case; punctuation counts", str.lower),
    Normalization(
        "lower_no_punctuation",
        "lower case; punctuation becomes a space, but for an apostrophe inside a word",
        _lower_without_punctuation,
    ),
)


def named_normalization(name: str) -> Normalization:
    for normalization in _NORMALIZATIONS:
        if normalization.name == name:
            return normalization
    names = ", ".join(normalization.name for normalization in _NORMALIZATIONS)
    raise InputError(f"normalization must be one of {names}, not {name!r}")
