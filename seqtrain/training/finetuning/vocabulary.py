"""Carries the tensors that have a row for each label over to another vocabulary."""

import logging
from collections import Counter
from collections.abc import Hashable

from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import AnyTokenizer, LosslessTokenizer
from seqtrain.data.module import DataModule

log = logging.getLogger(__name__)

_CHECKED_TEXTS, _MOST_UNKNOWN_SHARE = 20_000, 0.01
_NGRAM_TABLE = "embedding.table.weight"
# The pieces' rows come first. Then come those of the blank and any durations, or of the end or boundary label.
_BY_LABEL = (
    "predictor.embedding.weight",
    "joint.output.weight",
    "joint.output.bias",
    "ctc_output.weight",
    "ctc_output.bias",
    "embedding.weight",
    "ends_word",
    _NGRAM_TABLE,
    "output.weight",
)


def check_spelling(tokenizer: AnyTokenizer, data: DataModule) -> None:
    """A model would learn to write the unknown piece for what its vocabulary lacks, at a loss that looks healthy."""
    if isinstance(tokenizer, LosslessTokenizer):
        return
    texts = list(data.training_texts())
    sample = texts[:: max(1, len(texts) // _CHECKED_TEXTS)]
    unknown = Counter(piece for text in sample for piece in tokenizer.unknown_pieces(text))
    if not unknown:
        return
    share = sum(len(piece) * count for piece, count in unknown.items()) / sum(map(len, sample))
    examples = ", ".join(repr(piece) for piece, _ in unknown.most_common(5))
    problem = f"the checkpoint's vocabulary cannot spell {share:.2%} of the training text, such as {examples}"
    if share > _MOST_UNKNOWN_SHARE:
        raise InputError(f"{problem}: add finetune.vocabulary=extend or new, or write the text as the model does")
    log.warning(f"Training on the unknown piece where {problem}")


def carry_rows(
    weights: dict[str, Tensor], fresh: dict[str, Tensor], old: AnyTokenizer, new: AnyTokenizer
) -> dict[str, Tensor]:
    """The tensors of `weights` that depend on the vocabulary, in the shapes that they have in `fresh`.

    A new piece's row is the mean of the old pieces' plus its fresh values, so it starts out with an ordinary logit.
    """
    old_labels = {piece: label for label, piece in enumerate(_pieces(old))}
    shared = {label: old_labels[piece] for label, piece in enumerate(_pieces(new)) if piece in old_labels}
    log.info(f"Vocabulary: {len(shared)} pieces kept, {len(new) - len(shared)} new, {len(old) - len(shared)} dropped")
    labels_moved = any(label != old_label for label, old_label in shared.items())
    if isinstance(new, LosslessTokenizer):  # a piece of one byte takes over that byte's work
        shared = {label: piece[0] for label in range(len(new)) if len(piece := new.decode([label])) == 1} | shared
    carried = {}
    for name in _BY_LABEL:
        if name not in weights or name not in fresh or weights[name].shape[1:] != fresh[name].shape[1:]:
            continue
        source, rows = weights[name], fresh[name].clone()
        if rows.is_floating_point():
            rows[: len(new)] += source[: len(old)].mean(0)
        rows[list(shared)] = source[list(shared.values())]
        others = min(len(source) - len(old), len(rows) - len(new))  # either may end in padding
        if name == _NGRAM_TABLE and (labels_moved or len(source) - len(old) != len(rows) - len(new)):
            others = 2  # the boundary and the hidden label, without the n-grams, which are hashes of the labels
            log.info("Any n-grams start afresh, since they now hash to other rows")
        rows[len(new) : len(new) + others] = source[len(old) : len(old) + others]
        carried[name] = rows
    return carried


def _pieces(tokenizer: AnyTokenizer) -> list[Hashable]:
    labels = range(len(tokenizer))
    if isinstance(tokenizer, LosslessTokenizer):
        # A character can be a piece as well as a byte, and each has rows of its own.
        return [(label < 256, tokenizer.decode([label])) for label in labels]
    return list(tokenizer.pieces(labels))
