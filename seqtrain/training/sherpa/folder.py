"""The files that sherpa-onnx reads, and the choice between its two interfaces."""

import logging
from pathlib import Path

from seqtrain.data.text import WORD_MARK
from seqtrain.data.tokenizer import UNKNOWN, Tokenizer
from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.features import KaldiFilterbank
from seqtrain.training.pretrained.files import write_json
from seqtrain.training.sherpa.icefall import icefall_graphs
from seqtrain.training.sherpa.nemo import nemo_graphs
from seqtrain.training.sherpa.streaming import streaming_graph

log = logging.getLogger(__name__)

TOKENS, ARGUMENTS, STREAMING_ENCODER = "tokens.txt", "sherpa-onnx.json", "streaming_encoder.onnx"
_BLANK = "<blk>"


def has_exact_features(model: Transducer) -> bool:
    return isinstance(model.features, KaldiFilterbank) and not model.joint.durations


def write_sherpa(
    folder: Path, model: Transducer, tokenizer: Tokenizer, labels_per_frame: int, chunk: int | None = None
) -> None:
    """For a model without `unmet_settings`. `chunk` adds an encoder that streams, so many frames at a time."""
    symbols = _symbols(tokenizer)
    if has_exact_features(model):
        model_type, graphs, symbols = "transducer", icefall_graphs(model, labels_per_frame), [_BLANK, *symbols]
    else:
        model_type, graphs, symbols = "nemo_transducer", nemo_graphs(model), [*symbols, _BLANK]
        log.warning(
            "For a model with %s, sherpa-onnx computes other features, from which the ONNX encoder can only estimate "
            "the model's own. Some transcripts will differ: compare the error rates on your data",
            "token durations" if model.joint.durations else "NeMo's features",
        )
    for name, graph in graphs._asdict().items():
        graph.save(folder / f"{name}.onnx")
    if chunk:
        streaming_graph(model, labels_per_frame, chunk).save(folder / STREAMING_ENCODER)
    lines = (f"{symbol} {label}\n" for label, symbol in enumerate(symbols))
    (folder / TOKENS).write_text("".join(lines), encoding="utf-8")
    feature_dim = graphs.encoder.metadata.get("feat_dim", model.features.mel_bins)
    write_json(
        folder / ARGUMENTS, {"model_type": model_type, "sample_rate": model.sample_rate, "feature_dim": feature_dim}
    )


def _symbols(tokenizer: Tokenizer) -> list[str]:
    symbols = tokenizer.pieces(range(len(tokenizer)))
    # The search takes `<unk>` for a blank, and would part ways with ours from there on.
    if sign := tokenizer.decode([UNKNOWN]):
        symbols[UNKNOWN] = f"{WORD_MARK}{sign}{WORD_MARK}"
    return symbols
