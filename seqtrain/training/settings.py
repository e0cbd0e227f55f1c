"""A run's resolved configuration, as plain data."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from seqtrain.data.errors import InputError

Settings = dict[str, Any]
T = TypeVar("T")


def given(section: Settings) -> Settings:
    """Without the settings that were left null."""
    return {name: value for name, value in section.items() if value is not None}


def leaves(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted name."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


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


def construct(section: str, constructor: Callable[..., T], settings: Settings, *arguments: Any) -> T:
    """Call `constructor` with a section's settings, having checked numbers against the types that it declares."""
    parameters = inspect.signature(constructor).parameters
    with applying(section, RuntimeError, AssertionError):
        for name, value in settings.items():
            if name not in parameters and all(other.kind != other.VAR_KEYWORD for other in parameters.values()):
                raise InputError(f"{section}.{name} is not a setting of this kind of model")
            declared = parameters[name].annotation if name in parameters else None
            if declared is int and not isinstance(value, int):
                raise InputError(f"{section}.{name} must be a whole number, not {value!r}")
            if declared is float and not isinstance(value, int | float):
                raise InputError(f"{section}.{name} must be a number, not {value!r}")
        return constructor(*arguments, **settings)
