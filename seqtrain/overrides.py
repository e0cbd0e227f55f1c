"""Prepares arguments for Hydra, which would want `+` before a Trainer argument and quotes around a path or a text."""

import re
from collections.abc import Iterator
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from seqtrain.data.errors import InputError

_PATH_SETTING = re.compile(
    r"\+*(run_dir|checkpoint|input|output|corpus|text_file|data\.(train|val|test)(\.[\w-]+)?|(data|finetune)\.cache_dir)"
)
_ALREADY_HYDRA = re.compile(r"""|null|(['"]).*\1""", re.DOTALL)
_COLLECTION = re.compile(r"\[.*\]|\{.*\}", re.DOTALL)
_ITEM = r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*"|(?:\$\{[^}]*\}|[^\[\]{},])+"""
_TOKEN = re.compile(rf"\s*({_ITEM}|.)", re.DOTALL)
_NAME = re.compile(r"[^:{}]*:|")
_LEFT_TO_HYDRA = (ValueType.GLOB_CHOICE_SWEEP, ValueType.INTERVAL_SWEEP)


def is_setting(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))


def as_override(argument: str, sweeping: bool) -> str:
    key, _, value = argument.partition("=")
    if key.startswith("trainer."):
        return f"++{argument}"
    if key == "text" and value:
        return f"text={_quoted(value)}"
    if not value or not _PATH_SETTING.fullmatch(key) or (sweeping and value.startswith("choice(")):
        return argument
    has_parts = _COLLECTION.fullmatch(value) or (sweeping and "," in value)
    return f"{key}={''.join(_quoted_parts(value)) if has_parts else _quoted(value)}"


def check_setting(argument: str, sweeping: bool, conf: Path) -> None:
    """Hydra answers these mistakes with a traceback, or without naming the argument."""
    if argument.lstrip("+").startswith("="):
        raise InputError(f"{argument!r} names no setting: write key=value, without spaces around the =")
    try:
        override = OverridesParser.create().parse_override(as_override(argument, sweeping))
    except HydraException as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"cannot read {argument!r} ({reason}): quote a value with special characters") from error
    group = conf / override.key_or_group
    if override.is_delete() or override.value_type in _LEFT_TO_HYDRA or not group.is_dir():
        return
    for value in override.sweep_iterator() if override.is_sweep_override() else [override.value()]:
        names = value if isinstance(value, list) else [value]
        if not isinstance(value, dict) and not all(isinstance(name, str | QuotedString) for name in names):
            choices = ", ".join(sorted(file.stem for file in group.glob("*.yaml")))
            none = "; logger=[] is none" if group.name == "logger" else ""
            raise InputError(f"in {argument!r}, {group.name} takes the name of a file of settings: {choices}{none}")


def _quoted(path: str) -> str:
    return path if _ALREADY_HYDRA.fullmatch(path) else QuotedString(path, Quote.double).with_quotes()


def _quoted_parts(value: str) -> Iterator[str]:
    """A list, named sets or a sweep, bit by bit. A path in those ends at a comma or a bracket."""
    position, brackets = 0, [""]
    while match := _TOKEN.match(value, position):
        token, position = match[1].strip(), match.end()
        if token in ("[", "{"):
            brackets.append(token)
        elif token in ("]", "}"):
            brackets = brackets[:-1] or [""]
        yield token if token in ("[", "]", "{", "}", ",") else _quoted(token)
        if token in ("{", ",") and brackets[-1] == "{" and (name := _NAME.match(value, position)):
            yield name[0]
            position = name.end()
