"""Finds and opens the files of a corpus, which may be gzipped and may have upper-case extensions."""

import gzip
import itertools
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from seqtrain.data.errors import InputError

_FEWEST_TO_LIST, _MOST_LISTED_FOR_EACH = 8, 20


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_suffix(path: Path) -> str:
    """`.tsv` for `a.tsv` and for `a.TSV.gz`."""
    return (Path(path.stem) if is_gzipped(path) else path).suffix.lower()


@contextmanager
def open_unpacked(path: Path) -> Iterator[BinaryIO]:
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot unpack it: {error}") from error


def find_file(prefix: Path | str, ending: str) -> Path | None:
    """The file named `prefix` and then `ending`, or else that in upper case or gzipped."""
    names = (f"{prefix}{form}{packed}" for packed in ("", ".gz", ".GZ") for form in (ending, ending.upper()))
    return next(filter(Path.exists, map(Path, names)), None)


def files_under(folder: Path, visited: set[Path] | None = None) -> Iterator[Path]:
    """Those that are not hidden, in order of path. Follows links, but enters no folder twice."""
    visited = visited or set()
    visited.add(folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield folder / entry.name
        elif entry.is_dir() and (folder / entry.name).resolve() not in visited:
            yield from files_under(folder / entry.name, visited)


def missing_files(paths: Iterable[str]) -> set[str]:
    """Lists each folder that has many of them, which costs far less than a request for each, above all over NFS."""
    wanted = defaultdict(set)
    for path in paths:
        split = path.rfind("/") + 1
        wanted[path[:split]].add(path[split:])
    missing: set[str] = set()
    for folder, names in wanted.items():
        if len(names) >= _FEWEST_TO_LIST and os.access(folder or ".", os.R_OK):
            with os.scandir(folder or ".") as entries:
                listed = itertools.islice(entries, _MOST_LISTED_FOR_EACH * len(names))
                names.difference_update(entry.name for entry in listed if entry.is_file())
        missing.update(folder + name for name in names if not os.path.isfile(folder + name))  # noqa: PTH113
    return missing
