"""The `export` command."""

import logging
import tempfile
from pathlib import Path

from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.models.transducer import Transducer
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.loading import restore
from seqtrain.training.pretrained.folder import write_folder
from seqtrain.training.pretrained.parakeet import write_parakeet
from seqtrain.training.pretrained.parakeet_config import fits_parakeet
from seqtrain.training.settings import Settings

log = logging.getLogger(__name__)


def export(config: Settings) -> None:
    """Write a checkpoint as a folder, which appears whole or not at all."""
    if not config["output"]:
        raise InputError("output must name a folder")
    output = Path(config["output"]).expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{config['output']} already exists; choose another output=, or delete it")
    saved = Checkpoint.read(config["checkpoint"])
    model, tokenizer = restore(saved)
    settings = saved.config["model"]

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, suffix=".part") as scratch:
        folder = Path(scratch, output.name)
        folder.mkdir()
        if isinstance(model, Transducer) and isinstance(tokenizer, Tokenizer) and fits_parakeet(settings, model):
            write_parakeet(folder, settings, model, tokenizer)
            readers = "seqtrain and, as a Parakeet model, by transformers"
        else:
            write_folder(folder, saved.entries())
            readers = "seqtrain"
        folder.rename(output)  # which fails if something has filled it since
    log.info("Wrote %s, to be loaded by %s", config["output"], readers)
