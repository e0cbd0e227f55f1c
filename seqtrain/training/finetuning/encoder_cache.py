"""The outputs of a frozen speech encoder, computed once and kept on disk."""

import functools
import hashlib
import json
import logging
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from seqtrain.data.errors import InputError
from seqtrain.models.transducer import Transducer
from seqtrain.training.settings import Settings

log = logging.getLogger(__name__)

_FORMAT = 1  # raise it whenever the same weights and samples come to give other outputs
_KEY = "encoded"


class EncoderCache:
    """Stands in for `Transducer.encode`, as it is in evaluation mode and in float32.

    A folder is named by a digest of the encoder's weights and settings, and a file by one of a clip's samples. So no
    entry can be stale, runs may share the cache, and an interrupted run keeps what it computed.
    """

    def __init__(self, model: Transducer, settings: Settings, root: Path) -> None:
        self._model, self._settings, self._root = model, settings, root

    @functools.cached_property
    def folder(self) -> Path:
        """Named on first use, by when a resumed run has loaded its own weights."""
        folder = self._root / _encoder_digest(self._model, self._settings)
        folder.mkdir(parents=True, exist_ok=True)
        log.info("Keeping the encoder's outputs in %s; a clip is slow only the first time", folder)
        return folder

    def __call__(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        clips = [row[:length] for row, length in zip(audio.cpu(), lengths.tolist(), strict=True)]
        paths = [self.folder / f"{hashlib.sha256(_bytes(clip)).hexdigest()[:32]}.safetensors" for clip in clips]
        outputs = {row: output for row, path in enumerate(paths) if (output := _read(path)) is not None}
        if missing := [row for row in range(len(clips)) if row not in outputs]:
            for row, output in zip(missing, self._encode(audio[missing], lengths[missing]), strict=True):
                _write(paths[row], output)
                outputs[row] = output
        ordered = [outputs[row] for row in range(len(clips))]
        return pad_sequence(ordered, batch_first=True).to(audio.device), lengths.new_tensor(list(map(len, ordered)))

    @torch.no_grad()
    def _encode(self, audio: Tensor, lengths: Tensor) -> list[Tensor]:
        features, encoder = self._model.features, self._model.encoder.eval()
        with torch.autocast(audio.device.type, enabled=False):
            encoded, frame_counts = encoder(*features(audio[:, : max(1, int(lengths.max()))], lengths))
        return [rows[:count] for rows, count in zip(encoded.cpu(), frame_counts.tolist(), strict=True)]


def _encoder_digest(model: Transducer, settings: Settings) -> str:
    encoder = {name: value for name, value in settings["encoder"].items() if not name.endswith("dropout")}
    digest = hashlib.sha256(json.dumps([_FORMAT, settings["features"], encoder], sort_keys=True).encode())
    for tensor in (*model.features.state_dict().values(), *model.encoder.state_dict().values()):
        digest.update(_bytes(tensor))
    return digest.hexdigest()[:32]


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _read(path: Path) -> Tensor | None:
    try:
        return load_file(path)[_KEY]
    except (FileNotFoundError, SafetensorError):  # a power cut can leave a renamed file empty
        return None


def _write(path: Path, output: Tensor) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, suffix=".part") as scratch:
        unfinished = Path(scratch, path.name)
        unfinished.write_bytes(save({_KEY: output.contiguous()}))
        unfinished.replace(path)


def cache_encoder(model: nn.Module, config: Settings) -> None:
    """Apply `finetune.cache_dir` to a model whose parts have been frozen."""
    if not isinstance(model, Transducer):
        raise InputError("finetune.cache_dir keeps the outputs of a speech encoder, and this model has none")
    if config["finetune"]["unfreeze_after"] or any(weight.requires_grad for weight in model.encoder.parameters()):
        raise InputError("cached outputs need an encoder that never trains; to train it, add finetune.cache_dir=null")
    if model.chunks:
        raise InputError("a streaming encoder's outputs change with each batch's chunks: add finetune.cache_dir=null")
    if config["data"]["gain_db"]:
        raise InputError("a random gain makes every clip a new one: add data.gain_db=0, or finetune.cache_dir=null")
    root = Path(str(config["finetune"]["cache_dir"])).expanduser()
    model.encoder_cache = EncoderCache(model, config["model"], root)
