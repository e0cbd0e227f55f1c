"""Batched beam search for RNN-T and TDT models, in plain PyTorch.

A hypothesis is a node of the loss's lattice: some labels, and the frame that it has reached. Every arc raises the sum
of frame and length, so each step extends the hypotheses with the lowest sum (Saon et al., 2020). Those that a duration
took further wait, and so all the paths into a node have been added up before any leaves it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.predictor import PredictorState

# In one step a node is reached by one blank, by one label and by waiting. So many candidates a slot fill the beam.
_WAYS_INTO_A_NODE = 3
_NEVER = torch.iinfo(torch.int64).max
_HASH_FACTOR = 0x5851F42D4C957F2D


class ScoredHypothesis(NamedTuple):
    labels: list[int]
    score: float
    """The log of the summed probability of the alignments that stayed in the beam: at most minus the labels' cost."""
    frames: list[int]
    """Each label's frame, on the alignment that led wherever two met."""


class _Beam(NamedTuple):
    """Each is (B, hypotheses). An empty slot scores -inf."""

    score: Tensor
    frame: Tensor
    length: Tensor
    symbols_on_frame: Tensor
    """Of the best path into the node."""
    labels_hash: Tensor
    parent: Tensor
    """The slot that the hypothesis came from in the last step."""
    token: Tensor
    """The label that it gained in that step, or the blank."""


@torch.inference_mode()
def beam_search(
    model: Transducer,
    encoded: Tensor,
    frame_counts: Tensor,
    beam_size: int,
    max_symbols: int = 10,
    *,
    max_labels: int | None = None,
) -> list[list[ScoredHypothesis]]:
    """From one to `beam_size` different hypotheses for each item of the output of `model.encode`, the best first.

    A hypothesis takes at most `max_symbols` labels on one frame, and `max_labels` in all.
    """
    if min(beam_size, max_symbols) < 1:
        raise ValueError(f"beam_size and max_symbols must be at least 1, not {beam_size} and {max_symbols}")
    if not len(encoded):
        return []
    lattice = _Lattice(model, encoded, frame_counts, beam_size, max_symbols, max_labels)
    zeros = torch.zeros(len(encoded), beam_size, dtype=torch.int64, device=encoded.device)
    score = torch.full_like(zeros, -torch.inf, dtype=torch.float64)
    score[:, 0] = 0.0
    beam = _Beam(score, zeros, zeros, zeros, zeros, zeros, zeros + model.blank)
    predicted, state = _predict(model, beam.token.flatten(), None)
    steps = []
    while len(due := lattice.due_slots(beam)):
        frame_before, beam = beam.frame, _merge_and_prune(lattice.extend(beam, due, predicted), beam_size)
        predicted, state = _follow(model, beam, predicted, state)
        steps.append((beam.parent, beam.token, frame_before))
    return _trace_back(steps, beam.score, model.blank)


class _Lattice:
    """The arcs of a batch, as the loss defines them. Slots are numbered through the batch."""

    def __init__(
        self,
        model: Transducer,
        encoded: Tensor,
        frame_counts: Tensor,
        beam_size: int,
        max_symbols: int,
        max_labels: int | None,
    ) -> None:
        self._joint, self._beam_size = model.joint, beam_size
        self._max_symbols, self._max_labels = max_symbols, _NEVER if max_labels is None else max_labels
        self._encoded = model.joint.encoder_projection(encoded)
        durations = model.joint.durations
        blank_steps, label_steps = durations or (1,), durations or (0,)
        self._label_count = min(beam_size, model.blank)
        # By the token, which is the blank and then the best labels, and by the duration.
        self._steps = torch.tensor([blank_steps, *[label_steps] * self._label_count], device=encoded.device)
        self._is_label = torch.arange(len(self._steps), device=encoded.device)[:, None] > 0
        self._moves = self._is_label | (self._steps > 0)

        # Without a duration of 1, some numbers of frames cannot be covered. An item then ends at the last that can.
        coverable = [True]
        for count in range(1, encoded.shape[1] + 1):
            coverable.append(any(coverable[count - step] for step in blank_steps if 0 < step <= count))
        self._coverable = torch.tensor(coverable, device=encoded.device)
        counts = torch.arange(len(coverable), device=encoded.device)
        self._ends = (counts * self._coverable).cummax(dim=0).values[frame_counts, None]

    def due_slots(self, beam: _Beam) -> Tensor:
        """The unfinished hypotheses that are the least far along in their item."""
        unfinished = (beam.frame < self._ends) & (beam.score > -torch.inf)
        progress = torch.where(unfinished, beam.frame + beam.length, _NEVER)
        return (unfinished & (progress == progress.amin(dim=1, keepdim=True))).flatten().nonzero()[:, 0]

    def extend(self, beam: _Beam, due: Tensor, predicted: Tensor) -> _Beam:
        """The best of what the `due` slots lead to and of the other slots as they are, in order of score."""
        due_tokens, due_log_probs = self._arcs(beam, due, predicted)
        tokens = due_tokens.new_full((beam.score.numel(), len(self._steps)), self._joint.blank)
        log_probs = beam.score.new_full((beam.score.numel(), self._steps.numel()), -torch.inf)
        log_probs[:, 0] = 0.0  # waiting is a free blank that goes nowhere
        is_due = torch.zeros_like(tokens[:, 0]).index_fill_(0, due, 1).view_as(beam.score)
        tokens[due], log_probs[due] = due_tokens, due_log_probs.flatten(1).to(log_probs.dtype)

        scores = (beam.score.view(-1, 1) + log_probs).view(len(beam.score), -1)
        score, choice = scores.topk(min(_WAYS_INTO_A_NODE * self._beam_size, scores.shape[1]))
        parent, arc = choice // self._steps.numel(), choice % self._steps.numel()
        token = tokens.view(len(scores), -1).gather(1, choice // self._steps.shape[1])
        is_label = token != self._joint.blank
        step = self._steps.take(arc) * is_due.gather(1, parent)
        frame, length = beam.frame.gather(1, parent) + step, beam.length.gather(1, parent) + is_label
        symbols_on_frame = (beam.symbols_on_frame.gather(1, parent) + is_label) * (step == 0)
        labels_hash = beam.labels_hash.gather(1, parent)
        labels_hash = torch.where(is_label, ((labels_hash ^ labels_hash >> 32) + token + 1) * _HASH_FACTOR, labels_hash)
        return _Beam(score, frame, length, symbols_on_frame, labels_hash, parent, token)

    def _arcs(self, beam: _Beam, due: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens worth trying from each due slot, and their log-probabilities with each duration."""
        item, frame, blank = due // self._beam_size, beam.frame.take(due), self._joint.blank
        token_logits, duration_logits = self._joint(self._encoded[item, frame], predicted[due])
        dtype = torch.promote_types(token_logits.dtype, torch.float32)
        tokens = torch.nn.functional.pad(token_logits[:, :blank].topk(self._label_count).indices, (1, 0), value=blank)
        log_probs = token_logits.log_softmax(dim=-1, dtype=dtype).gather(1, tokens)[:, :, None]
        has_room = (beam.symbols_on_frame < self._max_symbols) & (beam.length < self._max_labels)
        allowed = ~self._is_label | has_room.take(due)[:, None, None]
        if self._joint.durations:
            log_probs = log_probs + duration_logits.log_softmax(dim=-1, dtype=dtype)[:, None] - self._joint.sigma
            # A label lands before the end, and a blank at most on it.
            frames_left = (self._ends.take(item) - frame)[:, None, None] - self._steps
            allowed = (
                allowed & self._moves & (frames_left >= self._is_label) & self._coverable[frames_left.clamp(min=0)]
            )
        return tokens, torch.where(allowed, log_probs, -torch.inf)


def _merge_and_prune(candidates: _Beam, beam_size: int) -> _Beam:
    """The first candidate on each node takes the probability of them all."""
    node, order = (candidates.labels_hash + candidates.frame).sort(dim=1, stable=True)
    score = candidates.score.gather(1, order)
    merged = score.clone()
    for shift in range(1, _WAYS_INTO_A_NODE):
        others = torch.where(node[:, shift:] == node[:, :-shift], score[:, shift:], -torch.inf)
        merged[:, :-shift] = merged[:, :-shift].logaddexp(others)
    merged[:, 1:].masked_fill_(node[:, 1:] == node[:, :-1], -torch.inf)
    score, kept = merged.topk(beam_size)
    kept = order.gather(1, kept)
    return _Beam(score, *(field.gather(1, kept) for field in candidates[1:]))


def _follow(model: Transducer, beam: _Beam, predicted: Tensor, state: PredictorState) -> tuple[Tensor, PredictorState]:
    """The predictor's output and state for each slot. In every predictor's state the batch is the last axis but one."""
    first_slots = torch.arange(0, beam.parent.numel(), beam.parent.shape[1], device=predicted.device)
    parents = (first_slots[:, None] + beam.parent).flatten()
    predicted, state = predicted.index_select(0, parents), tuple(part.index_select(-2, parents) for part in state)
    grown = ((beam.token != model.blank) & (beam.score > -torch.inf)).flatten().nonzero()[:, 0]
    if len(grown):
        before = tuple(part.index_select(-2, grown) for part in state)
        predicted[grown], after = _predict(model, beam.token.take(grown), before)
        for part, new_part in zip(state, after, strict=True):
            part.index_copy_(-2, grown, new_part)
    return predicted, state


def _predict(model: Transducer, label: Tensor, state: PredictorState | None) -> tuple[Tensor, PredictorState]:
    output, state = model.predictor.step(label, state)
    return model.joint.predictor_projection(output), state


def _trace_back(steps: list[tuple[Tensor, Tensor, Tensor]], scores: Tensor, blank: int) -> list[list[ScoredHypothesis]]:
    slots = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    paths = slots.new_empty(*scores.shape, 2, len(steps))
    for step, (parent, token, frame_before) in reversed(list(enumerate(steps))):
        paths[..., 0, step], slots = token.gather(1, slots), parent.gather(1, slots)
        paths[..., 1, step] = frame_before.gather(1, slots)
    return [
        [
            ScoredHypothesis(tokens[tokens != blank].tolist(), score, frames[tokens != blank].tolist())
            for (tokens, frames), score in zip(item_paths, item_scores, strict=True)
            if score != -torch.inf
        ]
        for item_paths, item_scores in zip(paths.cpu().numpy(), scores.tolist(), strict=True)
    ]
