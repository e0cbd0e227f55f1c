"""A transducer's `model` settings as the configuration of `transformers`' Parakeet, in both directions."""

from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.features import frame_sizes
from seqtrain.models.transducer.nemo_features import NemoFilterbank
from seqtrain.training.pretrained.files import Json
from seqtrain.training.settings import Settings

TDT, RNNT = "parakeet_tdt", "parakeet_rnnt"
_CLASSES = {TDT: "ParakeetForTDT", RNNT: "ParakeetForRNNT"}
# Ours, then theirs.
_ENCODER_NAMES = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "feed_forward_dim": "intermediate_size",
    "subsampling": "subsampling_factor",
    "subsampling_channels": "subsampling_conv_channels",
    "conv_kernel": "conv_kernel_size",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "bias": "attention_bias",
    "scale_input": "scale_input",
}
# What they can choose and we cannot. These are their defaults too.
_FIXED = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
_SPEC_AUGMENT = {"freq_masks": 2, "freq_width": 27, "time_masks_per_frame": 0.01, "time_width": 30}


def model_settings(config: Json, extractor: Json) -> Settings:
    """From `config.json` and the feature extractor's part of `processor_config.json`."""
    encoder, rate = config["encoder_config"], int(extractor["sampling_rate"])
    window_ms, hop_ms = (1000 * int(extractor[name]) / rate for name in ("win_length", "hop_length"))
    required = _FIXED | {
        "convolution_bias": encoder["attention_bias"],
        "blank_token_id": config["vocab_size"] - 1,
        "n_fft": frame_sizes(rate, window_ms, hop_ms)[2],
    }
    found = config | extractor | _FIXED | encoder
    for name, value in required.items():
        if found.get(name, value) != value:
            raise ValueError(f"{name} is {found[name]!r}, and seqtrain's transducer can only have {value!r} there")
    dim = config["decoder_hidden_size"]
    return {
        "architecture": "transducer",
        "features": {
            "kind": "nemo",
            "sample_rate": rate,
            "mel_bins": int(extractor["feature_size"]),
            "window_ms": window_ms,
            "hop_ms": hop_ms,
            "preemphasis": extractor["preemphasis"] or 0.0,
        },
        "spec_augment": dict(_SPEC_AUGMENT),
        "encoder": {ours: encoder[theirs] for ours, theirs in _ENCODER_NAMES.items()}
        | {"conv_norm": "batch", "attention_window": None},
        "predictor": {"kind": "lstm", "dim": dim, "layers": config["num_decoder_layers"], "dropout": 0.0},
        "joint": {
            "dim": dim,
            "activation": config["hidden_act"],
            "dropout": 0.0,
            "durations": config["durations"] if config["model_type"] == TDT else None,
            "sigma": 0.0,
        },
        "ctc_weight": 0.0,
        "fastemit_lambda": 0.0,
        "delay_penalty": 0.0,
    }


def fits_parakeet(settings: Settings, model: Transducer) -> bool:
    """Whether `transformers` can compute the same transcripts as `model`, which was built from `settings`."""
    durations = model.joint.durations or ()
    return (
        type(model) is Transducer
        and isinstance(model.features, NemoFilterbank)
        and model.features.mel_bins % model.encoder.stride == 0
        and model.encoder.attention_window is None
        and settings["encoder"]["conv_norm"] == "batch"
        and settings["predictor"]["kind"] == "lstm"
        and settings["predictor"]["dim"] == settings["joint"]["dim"]
        and durations == tuple(range(len(durations)))  # their search takes a duration's position for its value
    )


def model_config(settings: Settings, blank: int, pad: int) -> Json:
    """`config.json`"""
    encoder = {theirs: settings["encoder"][ours] for ours, theirs in _ENCODER_NAMES.items()}
    durations = settings["joint"]["durations"]
    model_type = TDT if durations else RNNT
    return {
        "architectures": [_CLASSES[model_type]],
        "model_type": model_type,
        "dtype": "float32",
        "vocab_size": blank + 1,
        "blank_token_id": blank,
        "pad_token_id": pad,
        "decoder_hidden_size": settings["predictor"]["dim"],
        "num_decoder_layers": settings["predictor"]["layers"],
        "hidden_act": settings["joint"]["activation"],
        **({"durations": list(durations)} if durations else {}),
        "encoder_config": {
            "model_type": "parakeet_encoder",
            **encoder,
            "convolution_bias": encoder["attention_bias"],
            "activation_dropout": encoder["dropout"],
            "layerdrop": 0.0,
            "num_mel_bins": settings["features"]["mel_bins"],
        },
    }


def generation_config(config: Json) -> Json:
    """`generation_config.json`, from `config.json`."""
    tokens = config["vocab_size"]
    duration_logits = list(range(tokens, tokens + len(config.get("durations", ()))))
    return {
        "decoder_start_token_id": config["blank_token_id"],
        "pad_token_id": config["pad_token_id"],
        # Never emitted. Without one, `generate` does not pad the shorter transcripts of a batch, but runs them on.
        "eos_token_id": tokens,
        "suppress_tokens": duration_logits or None,
    }


def extractor_config(features: NemoFilterbank) -> Json:
    """The feature extractor's part of `processor_config.json`."""
    return {
        "feature_extractor_type": "ParakeetFeatureExtractor",
        "feature_size": features.mel_bins,
        "sampling_rate": features.sample_rate,
        "win_length": features.window_size,
        "hop_length": features.hop,
        "n_fft": features.fft_size,
        "preemphasis": features.preemphasis,
        "return_attention_mask": True,
    }
