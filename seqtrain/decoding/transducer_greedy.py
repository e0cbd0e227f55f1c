"""Batched greedy search for RNN-T and TDT models, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.models.transducer import Transducer


class Hypothesis(NamedTuple):
    labels: list[int]
    frames: list[int]
    """The encoder frame at which each label was emitted."""


@torch.no_grad()
def greedy_search(model: Transducer, encoded: Tensor, frame_counts: Tensor, max_symbols: int = 10) -> list[Hypothesis]:
    """Decode the output of `model.encode`, emitting at most `max_symbols` labels on one frame.

    The outer loop runs over labels (Bataev et al., 2024): each utterance skips blanks at its own pace, and then the
    predictor takes one step for the whole batch.
    """
    if max_symbols < 1:
        raise ValueError(f"max_symbols must be at least 1, not {max_symbols}")
    encoded = model.joint.encoder_projection(encoded)
    items = torch.arange(len(encoded), device=encoded.device)
    durations = torch.tensor(model.joint.durations, device=encoded.device) if model.joint.durations else None
    frame, duration, symbols_on_frame = (torch.zeros_like(items) for _ in range(3))
    label, state = torch.full_like(items, model.blank), None
    hypotheses = [Hypothesis([], []) for _ in range(len(encoded))]

    while (searching := frame < frame_counts).any():
        predicted, state = model.predict(label[:, None], state)
        while searching.any():
            current = encoded[items, frame.clamp(max=encoded.shape[1] - 1)]
            token_logits, duration_logits = model.joint(current, predicted[:, 0])
            label = torch.where(searching, token_logits.argmax(dim=-1), label)
            if durations is not None:
                duration = torch.where(searching, durations[duration_logits.argmax(dim=-1)], duration)
            skipping = searching & (label == model.blank)
            frame = frame + skipping * duration.clamp(min=1)
            symbols_on_frame = symbols_on_frame * ~skipping
            searching = skipping & (frame < frame_counts)

        emissions = torch.stack([frame < frame_counts, label, frame], dim=1).tolist()
        for hypothesis, (emitted, new_label, new_frame) in zip(hypotheses, emissions, strict=True):
            if emitted:
                hypothesis.labels.append(new_label)
                hypothesis.frames.append(new_frame)
        symbols_on_frame = symbols_on_frame + 1
        advance = torch.maximum(duration, symbols_on_frame // max_symbols)
        frame = frame + advance
        symbols_on_frame = symbols_on_frame * (advance == 0)
    return hypotheses
