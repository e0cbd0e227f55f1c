"""Files that a crash or a full disk leaves either whole or as they were."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from seqtrain.data.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """For one writer at a time, who thus also clears away what a killed one left."""
    unfinished = path.with_name(".part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save buries it
        if not isinstance(cause, OSError):
            raise
        raise InputError(
            f"cannot write {path}: {cause.strerror}. What was saved before is whole: make room, and run this again"
        ) from error
    finally:
        unfinished.unlink(missing_ok=True)
