"""Greedy search with random weights at Parakeet 0.6B's sizes, beside `transformers`' `generate`. No encoder runs."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from harness import Case
from parakeet import EXTRACTOR
from torch import Tensor, nn

from seqtrain.decoding.transducer_greedy import greedy_search
from seqtrain.models.transducer import Transducer
from seqtrain.training.loading import build_model
from seqtrain.training.pretrained.parakeet_config import generation_config, model_settings
from seqtrain.training.pretrained.parakeet_weights import to_parakeet

_UNUSED_ENCODER = {"num_mel_bins": 128, "num_hidden_layers": 1, "intermediate_size": 8, "subsampling_conv_channels": 8}
_LABELS_PER_FRAME = 1 / 3


class _Encoded(nn.Module):
    """Stands for their encoder, and hands on its input."""

    main_input_name = "input_features"

    def forward(self, input_features: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput

        return ParakeetEncoderModelOutput(last_hidden_state=input_features, attention_mask=attention_mask)


class Models:
    """One random model, in both libraries, with a batch on which it emits about one label in three frames."""

    @torch.no_grad()
    def __init__(self, device: torch.device, tdt: bool, batch: int, frames: int) -> None:
        from transformers import ParakeetForRNNT, ParakeetForTDT

        their_class = ParakeetForTDT if tdt else ParakeetForRNNT
        config = their_class.config_class(encoder_config=_UNUSED_ENCODER)
        with device:
            self.theirs = their_class(config).eval()
            self.ours = build_model(model_settings(config.to_dict(), EXTRACTOR), config.blank_token_id).eval()
            self.encoded = torch.randn(batch, frames, config.encoder_config.hidden_size)
            self.counts = torch.linspace(frames, 0.7 * frames, batch).long()
            self.mask = torch.arange(frames) < self.counts[:, None]
        # Else the labels so far would hardly matter, and a wrong state would pass the check.
        for layer in self.ours.predictor.lstm.all_weights:
            layer[0] *= 8
        self.ours.joint.predictor_projection.weight *= 2
        if tdt:  # their search has no limit on the labels of one frame, and a random model might never leave it
            self.ours.joint.output.bias[config.vocab_size] = -100
        self.rate = _bias_blank(self.ours, self.encoded, self.counts)
        self.theirs.load_state_dict(to_parakeet(self.ours.state_dict()))
        self.theirs.encoder = _Encoded()
        self.theirs.generation_config.update(**generation_config(config.to_dict()), max_new_tokens=10 * frames)


def _bias_blank(model: Transducer, encoded: Tensor, counts: Tensor) -> float:
    """Bisects, and gives the labels per frame that it reached."""
    low, high = -2.0, 4.0
    for _ in range(12):
        model.joint.output.bias[model.blank] = middle = (low + high) / 2
        rate = sum(map(len, greedy_search(model, encoded, counts))) / int(counts.sum())
        if abs(rate - _LABELS_PER_FRAME) < 0.01:
            break
        low, high = (middle, high) if rate > _LABELS_PER_FRAME else (low, middle)
    return rate


def _their_paths(model: Any, encoded: Tensor, mask: Tensor) -> list[list[tuple[int, int]]]:
    output = model.generate(input_features=encoded, attention_mask=mask)
    labels, frames = output.sequences[:, 1:], output.durations.cumsum(dim=1)[:, :-1]
    emitted = (labels != model.config.blank_token_id) & (frames < mask.sum(dim=1, keepdim=True))
    return [
        list(zip(*(part[kept].tolist() for part in item), strict=True))
        for *item, kept in zip(labels, frames, emitted, strict=True)
    ]


def search_case(device: torch.device, tdt: bool, batch: int, frames: int) -> Case:
    models = Models(device, tdt, batch, frames)

    def error() -> float:
        """The share of paths that differ in a label or its frame. In float32, rounding would decide a few near ties."""
        ours, theirs = (copy.deepcopy(model).double() for model in (models.ours, models.theirs))
        paths = greedy_search(ours, models.encoded.double(), models.counts)
        expected = _their_paths(theirs, models.encoded.double(), models.mask)
        return sum([step[:2] for step in path] != other for path, other in zip(paths, expected, strict=True)) / batch

    return Case(
        f"{'TDT' if tdt else 'RNN-T'}, {batch} x {frames} frames, {models.rate:.2f} labels a frame",
        lambda: greedy_search(models.ours, models.encoded, models.counts),
        error,
        1 / batch,
        {"transformers": lambda: models.theirs.generate(input_features=models.encoded, attention_mask=models.mask)},
    )


def search_cases(device: torch.device) -> Iterator[Case]:
    batch, frames = (32, 188) if device.type == "cuda" else (4, 40)  # 188 frames are 15 s
    for size in (batch, 1):
        for tdt in (False, True):
            yield search_case(device, tdt, size, frames)
