"""A split may consist of named sets: those of training are mixed by weight, and held-out ones are scored apart."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from seqtrain.data.errors import InputError
from seqtrain.data.sources import Sets, Sources

log = logging.getLogger(__name__)

UNNAMED = ""

_MOST_IN_AN_EPOCH = 100_000_000


def named_sets(sets: Sets) -> dict[str, Sources]:
    """Plain sources are one set, which is `UNNAMED`."""
    if not isinstance(sets, Mapping):
        return {UNNAMED: sets}
    for name, sources in sets.items():
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise InputError(f"a set's name is made of letters, digits, _ and -, unlike {name!r}")
        if not sources:
            raise InputError(f"the set {name} names no data")
    return {str(name): sources for name, sources in sets.items()}


def consecutive_ranges(sizes: Mapping[str, int]) -> dict[str, range]:
    """Where each set's items lie once the sets are joined."""
    ends = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    return {name: range(*pair) for name, pair in zip(sizes, ends, strict=True)}


def check_weights(weights: Mapping[str, float], names: Iterable[str]) -> None:
    if not isinstance(weights, Mapping) or set(map(str, weights)) != set(names):
        raise InputError(
            "data.weights needs a weight for each named set of data.train, "
            "as in 'data.train={new:X,old:Y}' 'data.weights={new:3,old:1}'"
        )
    if not all(type(weight) in (int, float) and 0 < weight < math.inf for weight in weights.values()):
        raise InputError(f"data.weights must be positive numbers, not {weights}")


def mix(
    ranges: Mapping[str, range], weights: Mapping[str, float], lengths: np.ndarray, usable: np.ndarray
) -> np.ndarray:
    """An epoch's items, among which each set has its weight's share of the length.

    The set that is largest for its weight is there once. The others are repeated, so that no item is left out.
    """
    members = {name: usable[(items.start <= usable) & (usable < items.stop)] for name, items in ranges.items()}
    if empty := [name for name, items in members.items() if not len(items)]:
        raise InputError(f"the limits on length leave nothing of the training set {empty[0]}")
    needs = {str(name): weight / lengths[members[str(name)]].sum() for name, weight in weights.items()}
    passes = {name: need / min(needs.values()) for name, need in needs.items()}
    if sum(passes[name] * len(items) for name, items in members.items()) > _MOST_IN_AN_EPOCH:
        raise InputError(f"data.weights are so uneven that an epoch would have over {_MOST_IN_AN_EPOCH:,} items")
    log.info("train: passes in an epoch: %s", ", ".join(f"{count:.3g} over {name}" for name, count in passes.items()))
    counts = {name: round(passes[name] * len(items)) for name, items in members.items()}
    return np.concatenate(
        [items[np.arange(counts[name]) * len(items) // counts[name]] for name, items in members.items()]
    )
