"""SpecAugment (Park et al., 2019), drawn on the device for the whole batch at once."""

import torch
from torch import Tensor, nn


class SpecAugment(nn.Module):
    """In training, zeroes random bands of bins and spans of frames. Widths are uniform up to the given maximum.

    Time masks come at a rate per frame, so short and long utterances lose the same share.
    """

    def __init__(
        self, freq_masks: int = 2, freq_width: int = 27, time_masks_per_frame: float = 0.01, time_width: int = 30
    ) -> None:
        super().__init__()
        if min(freq_masks, freq_width, time_masks_per_frame, time_width) < 0:
            raise ValueError("the numbers and widths of SpecAugment's masks cannot be negative")
        if not isinstance(freq_masks, int):
            raise ValueError(f"freq_masks must be a whole number, not {freq_masks}")
        self.freq_masks, self.freq_width = freq_masks, freq_width
        self.time_masks_per_frame, self.time_width = time_masks_per_frame, time_width

    def forward(self, features: Tensor) -> Tensor:
        """(B, frames, bins) to the same."""
        if not self.training:
            return features
        time_masks = round(self.time_masks_per_frame * features.shape[1])
        spans = _random_spans(features, 1, time_masks, self.time_width)
        bands = _random_spans(features, 2, self.freq_masks, self.freq_width)
        return features.masked_fill(spans[:, :, None] | bands[:, None, :], 0.0)


def _random_spans(features: Tensor, dim: int, count: int, max_width: int) -> Tensor:
    """(B, size of dim), true inside any of `count` spans."""
    size = features.shape[dim]
    width, place = torch.rand(2, len(features), count, 1, device=features.device)
    width = width * min(max_width, size)
    start = place * (size - width)
    positions = torch.arange(size, device=features.device)
    return ((positions >= start) & (positions < start + width)).any(dim=1)
