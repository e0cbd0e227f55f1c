"""What the processes of a run tell each other. It goes between CPUs, so that none has to wait for its GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import distributed
from torch.distributed import ProcessGroup

T = TypeVar("T")

_group: ProcessGroup | None = None


def patient_group() -> ProcessGroup:
    """The first rank may take hours over a corpus, and a dead rank is noticed without a time limit."""
    return cast(ProcessGroup, distributed.new_group(backend="gloo", timeout=timedelta(days=365)))


@contextmanager
def connected() -> Iterator[None]:
    """Outside this, the functions below see a single rank."""
    global _group
    _group = patient_group()
    try:
        yield
    finally:
        _group = None


def are_connected() -> bool:
    return _group is not None


def count() -> int:
    return _group.size() if _group else 1


def rank() -> int:
    return _group.rank() if _group else 0


def once(make: Callable[[], T]) -> T:
    """The first rank calls `make` while the others wait for a copy of the result."""
    result: list[Any] = [make() if rank() == 0 else None]
    if _group:
        distributed.broadcast_object_list(result, group=_group, group_src=0)
    return result[0]


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * count()
    if _group:
        distributed.all_gather_object(values, value, _group)
    return values


def highest(*numbers: int) -> list[int]:
    """Of each number, the highest that any rank has."""
    if not _group:
        return list(numbers)
    tensor = torch.tensor(numbers)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX, _group)
    return tensor.tolist()
