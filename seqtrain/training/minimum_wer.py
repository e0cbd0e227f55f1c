"""Minimum word error rate training on N-best lists (Prabhavalkar et al., 2018; Guo et al., 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.transducer_beam import beam_search
from seqtrain.models.transducer import Transducer
from seqtrain.training.error_counts import ErrorCounts
from seqtrain.training.normalization import Normalization

Labels = list[int]


class MinimumWer:
    """Stands in for `Transducer.forward`. The options are `finetune.mwer`; see `conf/finetune/mwer.yaml`."""

    def __init__(
        self,
        model: Transducer,
        tokenizer: Tokenizer,
        normalization: Normalization,
        *,
        n_best: int,
        likelihood_weight: float,
    ) -> None:
        if n_best < 2:
            raise ValueError(f"n_best must be at least 2, as hypotheses are weighed against each other, not {n_best}")
        if not 0 <= likelihood_weight < torch.inf:
            raise ValueError(f"likelihood_weight must be 0 or more, not {likelihood_weight}")
        self._model, self._tokenizer, self._normalization = model, tokenizer, normalization
        self._n_best, self._likelihood_weight = n_best, likelihood_weight

    def __call__(self, audio: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> dict[str, Tensor]:
        """Summed over the batch: `loss`, and its terms `expected_errors` and `reference`."""
        encoded, frame_counts = self._model.encode(audio, lengths)
        reference = self._model.costs(encoded, frame_counts, targets, target_lengths)["loss"]
        lists = self._search(encoded, frame_counts, longest_reference=targets.shape[1])
        spoken = [
            self._words(row[:length]) for row, length in zip(targets.tolist(), target_lengths.tolist(), strict=True)
        ]
        errors = [
            torch.tensor([ErrorCounts.between(words, self._words(labels)).errors for labels in hypotheses])
            for words, hypotheses in zip(spoken, lists, strict=True)
        ]
        shares = self._shares(encoded, frame_counts, lists)
        expected = (shares * pad_sequence(errors, batch_first=True).to(shares)).sum()
        loss = expected + self._likelihood_weight * reference
        return {"loss": loss, "expected_errors": expected, "reference": reference}

    def _search(self, encoded: Tensor, frame_counts: Tensor, longest_reference: int) -> list[list[Labels]]:
        """As `predict` would search these encoder outputs."""
        model, was_training = self._model, self._model.predictor.training
        max_labels = 2 * longest_reference + 10  # or one runaway hypothesis would widen every lattice of the batch
        model.predictor.eval()
        with torch.autocast(encoded.device.type, enabled=False):
            encoded = encoded.to(model.joint.output.weight.dtype)
            beams = beam_search(model, encoded, frame_counts, self._n_best, max_labels=max_labels)
        model.predictor.train(was_training)
        return [[hypothesis.labels for hypothesis in beam] for beam in beams]

    def _shares(self, encoded: Tensor, frame_counts: Tensor, lists: Sequence[Sequence[Labels]]) -> Tensor:
        """Each hypothesis's share of its list's probability, (B, N), and 0 in the padding."""
        model, shape = self._model, (len(lists), max(map(len, lists)))
        rows = [labels for hypotheses in lists for labels in (*hypotheses, *[[]] * (shape[1] - len(hypotheses)))]
        histories = pad_sequence([torch.tensor([model.blank, *row]) for row in rows], batch_first=True)
        histories = histories.to(encoded.device)
        costs = model.joint.costs(
            model.joint.encoder_projection(encoded),
            model.predict(histories)[0].unflatten(0, shape),
            histories[:, 1:].unflatten(0, shape),
            frame_counts,
            frame_counts.new_tensor(list(map(len, rows))).view(shape),
        )
        is_padding = costs.new_tensor([[slot >= len(hypotheses) for slot in range(shape[1])] for hypotheses in lists])
        left_out = is_padding.bool() | (costs == torch.inf)
        # With -inf, an utterance that has no path at all would give NaN.
        return (-costs).masked_fill(left_out, torch.finfo(costs.dtype).min).softmax(dim=1) * ~left_out

    def _words(self, labels: Labels) -> list[str]:
        return self._normalization(self._tokenizer.decode(labels)).split()
