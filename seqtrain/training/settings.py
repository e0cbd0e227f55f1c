"""A run's resolved configuration, as plain data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from seqtrain.data.errors import InputError

Settings = dict[str, Any]


@contextmanager
def applying(section: str, *errors: type[Exception]) -> Iterator[None]:
    """Report a constructor's complaint about its arguments, or any of `errors`, as a mistake in that section."""
    complaints: tuple[type[Exception], ...] = (TypeError, ValueError, *errors)
    try:
        yield
    except InputError:
        raise
    except complaints as error:
        raise InputError(f"in the {section} settings: {error}") from error
