"""The lines of a TSV, whose quotes may be a spreadsheet's or the text's own. No field spans lines."""

import re

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_FIELD = re.compile(rf"({_QUOTED.pattern}|[^\t]*)\t")


def split_fields(line: str, columns: int | None = None) -> list[str]:
    """Every tab divides two fields, unless that gives more than `columns` and the tab lies within quotes."""
    fields = line.split("\t")
    if columns and len(fields) > columns:
        fields = [match[1] for match in _FIELD.finditer(line.rstrip("\r\n") + "\t")]
    return [field.strip() for field in fields]


def is_quoted(field: str) -> bool:
    return _QUOTED.fullmatch(field) is not None


def unquoted(field: str, all_quoted: bool) -> str:
    """Undo a spreadsheet's quoting, which wraps every field or those with quotes or tabs. Other quotes are text."""
    match = _QUOTED.fullmatch(field)
    return match[1].replace('""', '"') if match and (all_quoted or '"' in match[1] or "\t" in match[1]) else field
