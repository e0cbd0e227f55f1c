"""Adds one tokenizer's pieces to another's."""

from typing import Any

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import AnyTokenizer, restore_tokenizer


def extended(tokenizer: AnyTokenizer, learned: AnyTokenizer) -> AnyTokenizer:
    """`tokenizer`, followed by the pieces that only `learned` has. Every old piece keeps its label."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # protobuf is slow to import

    state: dict[str, Any] = tokenizer.state()
    ((key, addition),) = learned.state().items()
    if key not in state:
        raise InputError("this checkpoint's tokenizer cannot be extended; use finetune.vocabulary=new or keep")
    if addition is None:
        raise InputError("bytes add nothing to a vocabulary; set tokenizer.kind=bpe or unigram")
    if state[key] is None:  # bare bytes, with which every lossless vocabulary begins
        return learned
    model, other = ModelProto.FromString(state[key]), ModelProto.FromString(addition)
    kind = model.trainer_spec.model_type
    if other.trainer_spec.model_type not in (kind, TrainerSpec.CHAR):
        name = TrainerSpec.ModelType.Name(kind).lower()
        raise InputError(f"the checkpoint's pieces are of the kind {name}: to extend them, set tokenizer.kind={name}")
    known = {piece.piece for piece in model.pieces}
    # BPE's scores are the order of its merges, and the old ones must come first.
    shift = min(piece.score for piece in model.pieces) - 1 if kind == TrainerSpec.BPE else 0.0
    for piece in other.pieces:
        if piece.piece not in known and piece.type == piece.NORMAL:
            model.pieces.add(piece=piece.piece, score=piece.score + shift)
    return restore_tokenizer(state | {key: model.SerializeToString()})
