"""Builds models from settings and from checkpoints. Needs neither Lightning nor Hydra."""

import textwrap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import AnyTokenizer, restore_tokenizer
from seqtrain.decoding.generator import Generator
from seqtrain.decoding.recognizer import Recognizer
from seqtrain.decoding.translator import Translator
from seqtrain.models.sparse_transformer import SparseTransformer
from seqtrain.models.transducer import Transducer
from seqtrain.models.translator import MonotonicTransformer
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.settings import Settings, applying, construct, own_class

# A checkpoint only ever names a key of these tables: nothing is imported on its word.
_ARCHITECTURES: dict[str, type[nn.Module]] = {
    "transducer": Transducer,
    "translator": MonotonicTransformer,
    "sparse_transformer": SparseTransformer,
}
_FRONT_ENDS: dict[str, type[Recognizer | Translator | Generator]] = {
    "speech": Recognizer,
    "translation": Translator,
    "language": Generator,
}


class _WithoutRandomWeights(TorchFunctionMode):
    """Skips the drawing of parameters that are about to be loaded. The meta device would lose computed buffers too."""

    _DRAWS = (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_, Tensor.uniform_, Tensor.normal_)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self._DRAWS and isinstance(target := args[0] if args else kwargs["tensor"], nn.Parameter):
            return target
        return function(*args, **kwargs)


def load(
    source: str | Path,
    *,
    device: str | torch.device | None = None,
    model_class: type[nn.Module] | None = None,
    **decoding: Any,
) -> Any:
    """Open a run, a checkpoint file, a model's folder or a hub name for inference, on the GPU if there is one.

    The result is a `Recognizer`, a `Translator` or a `Generator`. `model_class` is needed for an architecture that is
    not built in. Other keywords replace the run's `decoding` settings.
    """
    checkpoint = Checkpoint.read(source)
    model, tokenizer = restore(checkpoint, model_class)
    # torch signals a missing driver or back end with several kinds of error.
    with applying("device", RuntimeError, AssertionError):
        model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    settings = checkpoint.config.get("decoding", {}) | decoding
    return construct("decoding", _FRONT_ENDS[checkpoint.config["task"]], settings, model.eval(), tokenizer)


def is_built_in(model: Settings) -> bool:
    return model["architecture"] in _ARCHITECTURES


def model_class_of(command: Settings) -> type[nn.Module] | None:
    return own_class(command, "model_class", nn.Module)


def tokenizer_of(checkpoint: Checkpoint) -> AnyTokenizer:
    try:
        tokenizer = restore_tokenizer(checkpoint.tokenizer)
        len(tokenizer)  # SentencePiece notices an empty model only when it is used
    except (KeyError, RuntimeError) as error:
        raise InputError("the checkpoint's tokenizer is damaged") from error
    return tokenizer


def restore(checkpoint: Checkpoint, model_class: type[nn.Module] | None = None) -> tuple[Any, AnyTokenizer]:
    tokenizer = tokenizer_of(checkpoint)
    with _WithoutRandomWeights():
        model = build_model(checkpoint.config["model"], len(tokenizer), model_class)
    try:
        model.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        first_problem = textwrap.shorten(str(error).splitlines()[1], 300)
        raise InputError(f"the checkpoint's weights do not fit its settings and tokenizer: {first_problem}") from error
    return model, tokenizer


def build_model(settings: Settings, vocab_size: int, model_class: type[nn.Module] | None = None) -> nn.Module:
    arguments = dict(settings)
    architecture = arguments.pop("architecture")
    model_class = model_class or _ARCHITECTURES.get(str(architecture))
    if model_class is None:
        raise InputError(
            f"the architecture {architecture!r} is not built in ({', '.join(_ARCHITECTURES)}); "
            "name its class with model_class=..., in the command or in seqtrain.load"
        )
    return construct("model", model_class, arguments, vocab_size)
