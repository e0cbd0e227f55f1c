"""Many strings in two buffers. Forked workers share those, but copy each page of Python objects that they touch."""

import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, overload

import numpy as np

T = TypeVar("T")

_SCANNED_AT_ONCE = 10_000


class Packed(Sequence[T]):
    """A sequence that makes each item when it is asked for."""

    @abstractmethod
    def _item(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        positions = range(len(self))
        if isinstance(index, slice):
            return [self._item(position) for position in positions[index]]
        return self._item(positions[operator.index(index)])

    def __iter__(self) -> Iterator[T]:
        return map(self._item, range(len(self)))


class Strings(Packed[str]):
    def __init__(self, strings: Iterable[str]) -> None:
        self._bytes = bytearray()

        def append(string: str) -> int:
            self._bytes += string.encode(errors="surrogateescape")  # a path may hold any bytes
            return len(self._bytes)

        self._bounds = np.append(0, np.fromiter(map(append, strings), np.int64))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _item(self, index: int) -> str:
        return self._bytes[self._bounds[index] : self._bounds[index + 1]].decode(errors="surrogateescape")

    def sample(self, size: int) -> list[str]:
        """About `size` bytes of them, always the same ones, and then one for each character that those lack."""
        if len(self._bytes) <= size:
            return list(self)
        chosen = np.random.default_rng(0).random(len(self)) < size / len(self._bytes)
        sample = [self._item(index) for index in np.flatnonzero(chosen).tolist()]
        known = set("".join(sample))
        known_ascii = "".join(filter(str.isascii, known)).encode()
        for first in range(0, len(self), _SCANNED_AT_ONCE):
            start, stop = self._bounds[[first, min(first + _SCANNED_AT_ONCE, len(self))]]
            for character in sorted(set(self._bytes[start:stop].translate(None, known_ascii).decode()) - known):
                if character not in known:
                    position = self._bytes.index(character.encode(), start)
                    sample.append(self._item(int(np.searchsorted(self._bounds, position, side="right")) - 1))
                    known.update(sample[-1])
        return sample
