"""Models on the Hugging Face hub."""

import re
from pathlib import Path

from seqtrain.data.errors import InputError
from seqtrain.training.pretrained.files import CONFIG
from seqtrain.training.pretrained.folder import FILES, read_config

_NAME = re.compile(r"(?!runs/)([A-Za-z0-9][\w-]*)/\w[\w.-]*(?<!\.ckpt)", re.ASCII)


def is_hub_name(source: str) -> bool:
    """OWNER/NAME, unless it looks more like a path, mistyped or not: that is never sent to the hub."""
    match = _NAME.fullmatch(source)
    return match is not None and not Path(match[1]).exists()


def download(name: str) -> Path:
    """The model's folder in the hub's cache. The weights are fetched only if they are of a model that we can read."""
    read_config(_fetch(name, [CONFIG]), name)
    return _fetch(name, list(FILES))


def _fetch(name: str, files: list[str]) -> Path:
    import huggingface_hub  # slow to import, and most runs have no need of it

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:  # its errors, and those of its HTTP client, share no other base
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name}: no such checkpoint or run here, and it could not be fetched from the Hugging Face hub: {reason}"
        ) from error
