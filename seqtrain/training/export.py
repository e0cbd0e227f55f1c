"""The `export` command, and `seqtrain.export`."""

import logging
import tempfile
from pathlib import Path
from typing import TypeGuard

from torch import nn

from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.models.transducer import Transducer
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.loading import is_built_in, model_class_of, restore
from seqtrain.training.pretrained.folder import write_folder
from seqtrain.training.pretrained.parakeet import write_parakeet
from seqtrain.training.pretrained.parakeet_config import fits_parakeet
from seqtrain.training.settings import Settings, applying
from seqtrain.training.sherpa.features import unmet_settings
from seqtrain.training.sherpa.folder import has_exact_features, write_sherpa

log = logging.getLogger(__name__)

_MOST_LABELS_PER_FRAME = 10  # as in our own greedy search


def export(config: Settings) -> None:
    options = {name: config[name] for name in ("onnx", "labels_per_frame", "chunk_ms")}
    export_model(config["checkpoint"], config["output"], model_class=model_class_of(config), **options)


def export_model(
    source: str | Path,
    output: str | Path,
    *,
    model_class: type[nn.Module] | None = None,
    onnx: bool | None = None,
    labels_per_frame: int = _MOST_LABELS_PER_FRAME,
    chunk_ms: int | None = None,
) -> None:
    """Write a run, a checkpoint file, a model's folder or a hub name as a folder, which appears whole or not at all.

    It includes ONNX files if sherpa-onnx can run the model. `onnx=True` insists on them, and `False` leaves them out.
    `labels_per_frame` is how many labels that package's search may emit on one frame of an RNN-T with Kaldi's features.
    `chunk_ms` is the chunk of a streaming model's second encoder, by default the middle size of its training.
    """
    if onnx is not None and type(onnx) is not bool:
        raise InputError(f"onnx must be true, false or null, not {onnx!r}")
    if type(labels_per_frame) is not int or not 1 <= labels_per_frame <= _MOST_LABELS_PER_FRAME:
        raise InputError(
            f"labels_per_frame must be a whole number from 1 to {_MOST_LABELS_PER_FRAME}, not {labels_per_frame!r}"
        )
    destination = _vacant_folder(output)
    saved = Checkpoint.read(source)
    model, tokenizer = restore(saved, model_class)
    settings = saved.config["model"]
    with_onnx = _wants_onnx(onnx, model, settings)
    if chunk_ms is not None and not with_onnx:
        raise InputError("chunk_ms applies to the ONNX files, and this export has none")
    chunk = _streaming_chunk(model, chunk_ms) if with_onnx else None

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, suffix=".part") as scratch:
        folder, readers = Path(scratch, destination.name), ["seqtrain"]
        folder.mkdir()
        if _is_transducer(model, settings) and isinstance(tokenizer, Tokenizer) and fits_parakeet(settings, model):
            write_parakeet(folder, settings, model, tokenizer)
            readers.append("transformers (as a Parakeet model)")
        else:
            write_folder(folder, saved.entries())
        if with_onnx:
            assert isinstance(tokenizer, Tokenizer)
            del saved  # a second copy of the weights
            write_sherpa(folder, model, tokenizer, labels_per_frame, chunk)
            readers.append("sherpa-onnx")
        folder.rename(destination)  # which fails if something has filled it since
    log.info("Wrote %s, to be loaded by %s", output, " or ".join(readers))


def _vacant_folder(output: str | Path) -> Path:
    if not output:
        raise InputError("output must name a folder")
    path = Path(output).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{output} already exists; choose another output=, or delete it")
    return path


def _is_transducer(model: nn.Module, settings: Settings) -> TypeGuard[Transducer]:
    """Other formats are written from the built-in parts, and would miss what a subclass changes."""
    return isinstance(model, Transducer) and is_built_in(settings)


def _wants_onnx(onnx: bool | None, model: nn.Module, settings: Settings) -> bool:
    if onnx is False:
        return False
    if not _is_transducer(model, settings):
        if onnx:
            raise InputError(f"only a transducer can be written as ONNX, and this is a {settings['architecture']}")
        return False
    if unmet := unmet_settings(settings["features"], model.sample_rate):
        reason = f"sherpa-onnx computes features only with {' and '.join(unmet)}"
        if onnx:
            raise InputError(f"cannot write ONNX: {reason}")
        log.warning("Leaving out the ONNX files: %s", reason)
    return not unmet


def _streaming_chunk(model: Transducer, chunk_ms: int | None) -> int | None:
    """In frames, if there is to be a streaming encoder."""
    if chunk_ms is None and not model.chunks:
        return None
    with applying("chunk_ms"):
        chunks = model.streaming_chunks()
        frames = chunks.frames(chunks.usual_ms if chunk_ms is None else chunk_ms)
    if has_exact_features(model):
        return frames
    reason = "sherpa-onnx cannot stream a model with token durations"
    if chunk_ms is not None:
        raise InputError(f"chunk_ms: {reason}")
    log.warning("Leaving out the streaming encoder: %s", reason)
    return None
