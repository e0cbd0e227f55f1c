"""SentencePiece models as Hugging Face's `tokenizer.json`, in both directions, with every piece keeping its label."""

import base64
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from seqtrain.data.text import WORD_MARK
from seqtrain.data.tokenizer import Tokenizer

Json = dict[str, Any]

_Piece = ModelProto.SentencePiece
_METASPACE = {"type": "Metaspace", "replacement": WORD_MARK, "prepend_scheme": "always", "split": True}


def from_tokenizer_json(description: Json, size: int) -> Tokenizer:
    """The tokenizer of labels 0 to `size` - 1. The description must itself come from a SentencePiece model."""
    if (description["pre_tokenizer"] or {}).get("type") != "Metaspace":
        raise ValueError("the tokenizer is not one of SentencePiece's: its pre_tokenizer is not Metaspace")
    kind, labels, scores, unknown = _read_model(description["model"])
    added = {token["content"]: token for token in description["added_tokens"]}
    pieces = {label: piece for piece, label in labels.items()} | {token["id"]: text for text, token in added.items()}
    if missing := [label for label in range(size) if label not in pieces]:
        raise ValueError(f"the model has {size} labels, but the tokenizer has no piece for label {missing[0]}")

    proto = ModelProto()
    proto.trainer_spec.model_type, proto.trainer_spec.unk_surface = kind, ""
    for piece in (pieces[label] for label in range(size)):
        role = _Piece.NORMAL
        if piece in added:
            role = _Piece.CONTROL if added[piece]["special"] else _Piece.USER_DEFINED
        proto.pieces.add(piece=piece, score=scores.get(piece, 0.0), type=_Piece.UNKNOWN if piece == unknown else role)
    normalizer = description["normalizer"] or {}
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("type") == "Precompiled":
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    return Tokenizer(proto.SerializeToString())


def _read_model(model: Json) -> tuple[Any, dict[str, int], dict[str, float], str]:
    """The kind of model, each piece's label and score, and the unknown piece."""
    vocabulary = model["vocab"]
    if model["type"] == "Unigram":
        labels = {piece: label for label, (piece, _) in enumerate(vocabulary)}
        return TrainerSpec.UNIGRAM, labels, dict(vocabulary), vocabulary[model["unk_id"]][0]
    if model["type"] == "WordLevel":
        return TrainerSpec.WORD, vocabulary, {}, model["unk_token"]
    if model["type"] == "BPE":
        merged = ["".join(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
        scores = {piece: -float(rank) for rank, piece in enumerate(dict.fromkeys(merged))}
        return TrainerSpec.BPE, vocabulary, scores, model["unk_token"]
    raise ValueError(f"the tokenizer is not one of SentencePiece's: its model is {model['type']}")


def to_tokenizer_json(tokenizer: Tokenizer, blank: str) -> Json:
    """With `blank` as a special token after the last piece."""
    proto = ModelProto.FromString(tokenizer.state()["sentencepiece"])
    added = [
        _added_token(label, piece.piece, special=piece.type != _Piece.USER_DEFINED)
        for label, piece in enumerate(proto.pieces)
        if piece.type != _Piece.NORMAL
    ]
    normalizers: list[Json] = [{"type": "NFC"}]
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()})
    normalizers.append({"type": "Strip", "strip_left": False, "strip_right": True})
    normalizers.append({"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "})
    return {
        "version": "1.0",
        "added_tokens": [*added, _added_token(len(proto.pieces), blank, special=True)],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": _METASPACE,
        "decoder": _METASPACE,
        "model": _describe_model(proto),
    }


def _added_token(label: int, text: str, *, special: bool) -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": label, "content": text, "special": special, **flags}


def _describe_model(proto: Any) -> Json:
    labels = {piece.piece: label for label, piece in enumerate(proto.pieces)}
    unknown = next(piece.piece for piece in proto.pieces if piece.type == _Piece.UNKNOWN)
    kind = proto.trainer_spec.model_type
    if kind == TrainerSpec.UNIGRAM:
        return {"type": "Unigram", "unk_id": labels[unknown], "vocab": [[p.piece, p.score] for p in proto.pieces]}
    if kind == TrainerSpec.WORD:
        return {"type": "WordLevel", "unk_token": unknown, "vocab": labels}
    # SentencePiece joins any two neighbours that spell a piece, the best-scoring piece first.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "vocab": labels, "merges": merges}
