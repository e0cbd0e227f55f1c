"""The folder in which `transformers` keeps a Parakeet transducer and its processor."""

from pathlib import Path
from typing import Any

from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.nemo_features import NemoFilterbank
from seqtrain.training.pretrained import parakeet_config
from seqtrain.training.pretrained.files import CONFIG, Json, read_json, read_weights, write_json, write_weights
from seqtrain.training.pretrained.parakeet_weights import from_parakeet, to_parakeet
from seqtrain.training.settings import Settings

MODEL_TYPES = (parakeet_config.TDT, parakeet_config.RNNT)
TOKENIZER, PROCESSOR = "tokenizer.json", "processor_config.json"
_BLANK, _PAD = "<blank>", "<pad>"
_DEFAULT_OPTIM = Path(__file__).parents[2] / "conf" / "optim" / "adamw.yaml"


def read_parakeet(folder: Path, config: Json) -> dict[str, Any]:
    """The fields of a checkpoint."""
    import yaml  # this and protobuf would slow the start of every command

    from seqtrain.data.tokenizer_json import from_tokenizer_json

    processor, description = read_json(folder / PROCESSOR), read_json(folder / TOKENIZER)
    try:
        model = parakeet_config.model_settings(config, processor["feature_extractor"])
        tokenizer = from_tokenizer_json(description, config["vocab_size"] - 1)
    except KeyError as error:
        raise InputError(f"{folder}: its {CONFIG}, {PROCESSOR} or {TOKENIZER} lacks the entry {error}") from error
    except (ArithmeticError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{folder}: cannot use this Parakeet model: {error}") from error
    settings = {"task": "speech", "model": model, "data": {}, "optim": yaml.safe_load(_DEFAULT_OPTIM.read_bytes())}
    weights = from_parakeet(read_weights(folder))
    return {"config": settings, "tokenizer": tokenizer.state(), "weights": weights, "step": 0}


def write_parakeet(folder: Path, settings: Settings, model: Transducer, tokenizer: Tokenizer) -> None:
    """For a model that `fits_parakeet`. A CTC head, which only training uses, is left out."""
    from seqtrain.data.tokenizer_json import to_tokenizer_json

    assert isinstance(model.features, NemoFilterbank)
    description = to_tokenizer_json(tokenizer, _BLANK)
    specials = {token["content"]: token["id"] for token in description["added_tokens"] if token["special"]}
    pad = _PAD if _PAD in specials else _BLANK
    config = parakeet_config.model_config(settings, model.blank, specials[pad])
    processor = {
        "processor_class": "ParakeetProcessor",
        "blank_token": _BLANK,
        "decoder_type": "tdt" if model.joint.durations else "rnnt",
        "feature_extractor": parakeet_config.extractor_config(model.features),
    }
    tokenizer_config = {"tokenizer_class": "ParakeetTokenizer", "pad_token": pad, "clean_up_tokenization_spaces": False}
    write_json(folder / CONFIG, config)
    write_json(folder / "generation_config.json", parakeet_config.generation_config(config))
    write_json(folder / PROCESSOR, processor)
    write_json(folder / TOKENIZER, description)
    write_json(folder / "tokenizer_config.json", tokenizer_config)
    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("ctc_output.")}
    write_weights(folder, to_parakeet(weights))
