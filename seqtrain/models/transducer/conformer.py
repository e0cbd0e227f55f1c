"""The Conformer encoder (Gulati et al., 2020)."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.padding import padding_mask
from seqtrain.models.transducer.attention import RelativeSelfAttention, relative_positions
from seqtrain.models.transducer.subsampling import DepthwiseSubsampling


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, hidden_dim, bias=bias)
        self.dropout = nn.Dropout(dropout)
        self.contract = nn.Linear(hidden_dim, dim, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.dropout(F.silu(self.expand(x))))


class Convolution(nn.Module):
    def __init__(self, dim: int, kernel_size: int, norm: Literal["layer", "batch"], bias: bool) -> None:
        super().__init__()
        if kernel_size % 2 == 0:
            raise ValueError(f"conv_kernel must be odd, not {kernel_size}")
        if norm not in ("layer", "batch"):
            raise ValueError(f"conv_norm must be layer or batch, not {norm!r}")
        self.gate = nn.Linear(dim, 2 * dim, bias=bias)
        self.depthwise = nn.Conv1d(dim, dim, kernel_size, padding=kernel_size // 2, groups=dim, bias=bias)
        self.norm = nn.LayerNorm(dim) if norm == "layer" else nn.BatchNorm1d(dim)
        self.output = nn.Linear(dim, dim, bias=bias)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = F.glu(self.gate(x)).masked_fill(padding[:, :, None], 0.0)
        x = self.depthwise(x.mT).mT
        x = self.norm(x.flatten(0, 1)).view(x.shape)  # both norms take (frames, dim)
        return self.output(F.silu(x))


class ConformerBlock(nn.Module):
    def __init__(
        self,
        dim: int,
        heads: int,
        feed_forward_dim: int,
        conv_kernel: int,
        conv_norm: Literal["layer", "batch"],
        dropout: float,
        attention_dropout: float,
        bias: bool,
    ) -> None:
        super().__init__()
        self.feed_forward_in_norm = nn.LayerNorm(dim)
        self.feed_forward_in = FeedForward(dim, feed_forward_dim, dropout, bias)
        self.attention_norm = nn.LayerNorm(dim)
        self.attention = RelativeSelfAttention(dim, heads, attention_dropout, bias)
        self.convolution_norm = nn.LayerNorm(dim)
        self.convolution = Convolution(dim, conv_kernel, conv_norm, bias)
        self.feed_forward_out_norm = nn.LayerNorm(dim)
        self.feed_forward_out = FeedForward(dim, feed_forward_dim, dropout, bias)
        self.output_norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, positions: Tensor, hidden: Tensor, padding: Tensor) -> Tensor:
        x = x.add(self.dropout(self.feed_forward_in(self.feed_forward_in_norm(x))), alpha=0.5)
        x = x + self.dropout(self.attention(self.attention_norm(x), positions, hidden))
        x = x + self.dropout(self.convolution(self.convolution_norm(x), padding))
        x = x.add(self.dropout(self.feed_forward_out(self.feed_forward_out_norm(x))), alpha=0.5)
        return self.output_norm(x)


class ConformerEncoder(nn.Module):
    """Subsampling, then Conformer blocks.

    `attention_window` is how many frames a query sees on each side, or all if None. `bias` covers the blocks' linear
    and convolutional layers, and `scale_input` multiplies their input by sqrt(dim).
    """

    def __init__(
        self,
        mel_bins: int,
        *,
        dim: int,
        layers: int,
        heads: int,
        feed_forward_dim: int,
        subsampling: int = 4,
        subsampling_channels: int = 256,
        conv_kernel: int = 31,
        conv_norm: Literal["layer", "batch"] = "batch",
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        attention_window: int | None = None,
        bias: bool = True,
        scale_input: bool = True,
    ) -> None:
        super().__init__()
        if attention_window is not None and attention_window < 0:
            raise ValueError(f"attention_window cannot be negative ({attention_window})")
        self.dim, self.stride, self.attention_window, self.scale_input = dim, subsampling, attention_window, scale_input
        self.subsampling = DepthwiseSubsampling(mel_bins, dim, subsampling, subsampling_channels)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            ConformerBlock(dim, heads, feed_forward_dim, conv_kernel, conv_norm, dropout, attention_dropout, bias)
            for _ in range(layers)
        )

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, frames, mel_bins) to (B, T, dim), with the subsampled lengths. Outputs on padding mean nothing."""
        x, lengths = self.subsampling(features, lengths)
        x = self.dropout(x * self.dim**0.5 if self.scale_input else x)
        positions = relative_positions(x.shape[1], self.dim, x.device).to(x.dtype)
        padding = padding_mask(lengths, x.shape[1])
        hidden = self._hidden_keys(padding)
        for block in self.blocks:
            x = block(x, positions, hidden, padding)
        return x, lengths

    def _hidden_keys(self, padding: Tensor) -> Tensor:
        """(B, 1, T or 1, T), true where a query may not see a key."""
        hidden = padding[:, None, None, :]
        if self.attention_window is None:
            return hidden
        frames = torch.arange(padding.shape[1], device=padding.device)
        distances = (frames[:, None] - frames).abs()
        # Padding keeps sight of itself, since a softmax over nothing is undefined.
        return (hidden | (distances > self.attention_window)) & (distances > 0)
