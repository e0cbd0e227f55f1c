"""FastConformer's depthwise convolutional subsampling (Rekesh et al., 2023)."""

import math

from torch import Tensor, nn

from seqtrain.models.padding import padding_mask


class DepthwiseSubsampling(nn.Module):
    """Halves time and frequency with one full convolution, then with depthwise-separable ones."""

    def __init__(self, mel_bins: int, dim: int, factor: int, channels: int) -> None:
        super().__init__()
        if factor not in (4, 8):
            raise ValueError(f"subsampling must be 4 or 8, not {factor}")
        self.stages = nn.ModuleList([nn.Conv2d(1, channels, 3, stride=2, padding=1)])
        for _ in range(int(math.log2(factor)) - 1):
            depthwise = nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels)
            self.stages.append(nn.Sequential(depthwise, nn.Conv2d(channels, channels, 1)))
        self.projection = nn.Linear(channels * math.ceil(mel_bins / factor), dim)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, frames, mel_bins) to (B, ceil(frames / factor), dim), with the new lengths."""
        x = features[:, None]
        for stage in self.stages:
            # An utterance's last frames must see zeros, as they do when it is alone.
            x = x.masked_fill(padding_mask(lengths, x.shape[2])[:, None, :, None], 0.0)
            x = stage(x).relu()
            lengths = (lengths + 1) // 2
        return self.projection(x.transpose(1, 2).flatten(2)), lengths
