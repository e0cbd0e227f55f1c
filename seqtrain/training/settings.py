"""A run's resolved configuration, as plain data."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from seqtrain.data.errors import InputError
from seqtrain.training.setting_types import check_types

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
    """Call `constructor` with a section's settings, having checked them against the types that it declares."""
    parameters = inspect.signature(constructor).parameters
    for name in settings:
        if name not in parameters and all(other.kind != other.VAR_KEYWORD for other in parameters.values()):
            raise InputError(f"{section}.{name} is not a setting of this kind of model")
    check_types(section, constructor, settings)
    with applying(section, RuntimeError, AssertionError):
        return constructor(*arguments, **settings)


def own_class(command: Settings, key: str, base: type[T]) -> type[T] | None:
    """Import the subclass of `base` that `key` names, if any. Never pass the settings that a checkpoint holds."""
    if (name := command.get(key)) is None:
        return None
    try:
        found = pkgutil.resolve_name(str(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {key}={name}: {error}. Is its package installed, or on PYTHONPATH?") from error
    if not isinstance(found, type) or not issubclass(found, base):
        raise InputError(f"{key}={name} must be a subclass of {base.__module__}.{base.__name__}")
    return found
