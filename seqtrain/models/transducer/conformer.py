"""The Conformer encoder (Gulati et al., 2020)."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.checks import check_counts, check_rates
from seqtrain.models.compilation import compiled, varying
from seqtrain.models.padding import padding_mask
from seqtrain.models.transducer.attention import AttentionCache, RelativeSelfAttention, relative_positions
from seqtrain.models.transducer.chunks import outside_chunk
from seqtrain.models.transducer.history import History
from seqtrain.models.transducer.opaque_convolution import opaque_depthwise
from seqtrain.models.transducer.subsampling import DepthwiseSubsampling


class BlockCache(NamedTuple):
    attention: AttentionCache
    convolution: History


class FeedForward(nn.Module):
    def __init__(self, dim: int, hidden_dim: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.expand = nn.Linear(dim, hidden_dim, bias=bias)
        self.dropout = nn.Dropout(dropout)
        self.contract = nn.Linear(hidden_dim, dim, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.dropout(F.silu(self.expand(x))))


class Convolution(nn.Module):
    """The kernel is centred on its frame, or if `causal` ends there."""

    def __init__(self, dim: int, kernel_size: int, norm: Literal["layer", "batch"], bias: bool, causal: bool) -> None:
        super().__init__()
        if kernel_size % 2 == 0:
            raise ValueError(f"conv_kernel must be odd, not {kernel_size}")
        if norm not in ("layer", "batch"):
            raise ValueError(f"conv_norm must be layer or batch, not {norm!r}")
        self.kernel_size, self.causal = kernel_size, causal
        self.gate = nn.Linear(dim, 2 * dim, bias=bias)
        self.depthwise = nn.Conv1d(
            dim, dim, kernel_size, padding=0 if causal else kernel_size // 2, groups=dim, bias=bias
        )
        self.norm = nn.LayerNorm(dim) if norm == "layer" else nn.BatchNorm1d(dim)
        self.output = nn.Linear(dim, dim, bias=bias)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = F.glu(self.gate(x)).masked_fill(padding[:, :, None], 0.0)
        return self._convolve(F.pad(x, (0, 0, self.kernel_size - 1, 0)) if self.causal else x)

    def step(self, x: Tensor, history: History) -> Tensor:
        """As `forward` for a stream's next chunk."""
        inputs = history.extend(F.glu(self.gate(x)))
        return self._convolve(F.pad(inputs, (0, 0, history.size + x.shape[1] - inputs.shape[1], 0)))

    def _convolve(self, x: Tensor) -> Tensor:
        is_compiled = self.training and torch.compiler.is_compiling()
        x = (opaque_depthwise(self.depthwise, x.mT) if is_compiled else self.depthwise(x.mT)).mT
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
        causal: bool,
    ) -> None:
        super().__init__()
        self.feed_forward_in_norm = nn.LayerNorm(dim)
        self.feed_forward_in = FeedForward(dim, feed_forward_dim, dropout, bias)
        self.attention_norm = nn.LayerNorm(dim)
        self.attention = RelativeSelfAttention(dim, heads, attention_dropout, bias)
        self.convolution_norm = nn.LayerNorm(dim)
        self.convolution = Convolution(dim, conv_kernel, conv_norm, bias, causal)
        self.feed_forward_out_norm = nn.LayerNorm(dim)
        self.feed_forward_out = FeedForward(dim, feed_forward_dim, dropout, bias)
        self.output_norm = nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, positions: Tensor, hidden: Tensor, padding: Tensor) -> Tensor:
        x = self._begin(x)
        x = x + self.dropout(self.attention(self.attention_norm(x), positions, hidden))
        x = x + self.dropout(self.convolution(self.convolution_norm(x), padding))
        return self._end(x)

    def step(self, x: Tensor, hidden: Tensor, cache: BlockCache) -> Tensor:
        """As `forward` in evaluation mode, for a stream's next chunk."""
        x = self._begin(x)
        x = x + self.attention.step(self.attention_norm(x), cache.attention, hidden)
        x = x + self.convolution.step(self.convolution_norm(x), cache.convolution)
        return self._end(x)

    def _begin(self, x: Tensor) -> Tensor:
        return x.add(self.dropout(self.feed_forward_in(self.feed_forward_in_norm(x))), alpha=0.5)

    def _end(self, x: Tensor) -> Tensor:
        x = x.add(self.dropout(self.feed_forward_out(self.feed_forward_out_norm(x))), alpha=0.5)
        return self.output_norm(x)


class ConformerEncoder(nn.Module):
    """Subsampling, then Conformer blocks.

    `attention_window` is how many frames a query sees on each side, or all if None. `bias` covers the blocks' linear
    and convolutional layers, and `scale_input` multiplies their input by sqrt(dim). With a `left_context`, which is
    how many frames before its chunk a query sees, the convolutions are causal and the encoder can stream.
    """

    compiles_training = False

    def __init__(
        self,
        mel_bins: int,
        left_context: int | None = None,
        /,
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
        check_counts(layers=layers, feed_forward_dim=feed_forward_dim, subsampling_channels=subsampling_channels)
        check_rates(dropout=dropout, attention_dropout=attention_dropout)
        if attention_window is not None and attention_window < 0:
            raise ValueError(f"attention_window cannot be negative ({attention_window})")
        self.dim, self.stride, self.attention_window, self.scale_input = dim, subsampling, attention_window, scale_input
        self.left_context, causal = left_context, left_context is not None
        self.subsampling = DepthwiseSubsampling(mel_bins, dim, subsampling, subsampling_channels)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            ConformerBlock(
                dim, heads, feed_forward_dim, conv_kernel, conv_norm, dropout, attention_dropout, bias, causal
            )
            for _ in range(layers)
        )

    def forward(self, features: Tensor, lengths: Tensor, chunk: int | Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(B, frames, mel_bins) to (B, T, dim), with the subsampled lengths. Outputs on padding mean nothing.

        With `chunk`, no output depends on anything after its own chunk of that many frames.
        """
        x, lengths = self.embed(features, lengths)
        positions = relative_positions(x.shape[1], self.dim, x.device).to(x.dtype)
        padding = padding_mask(lengths, x.shape[1])
        hidden = self._hidden_keys(padding, chunk)
        if not (self.compiles_training and self.training):
            for block in self.blocks:
                x = block(x, positions, hidden, padding)
            return x, lengths
        context = varying(positions, 0), varying(hidden, 0, 2, 3), varying(padding, 0, 1)
        for block in self.blocks:  # the first one gets float32 too, so that it shares the others' graph
            x = compiled(ConformerBlock.forward)(block, varying(x.float(), 0, 1), *context)
        return x, lengths

    def new_caches(self, chunk: int) -> list[BlockCache]:
        """The state in which `step` starts a stream of chunks of `chunk` frames."""
        assert self.left_context is not None
        past = self.left_context if self.attention_window is None else min(self.left_context, self.attention_window)
        return [
            BlockCache(block.attention.new_cache(chunk, past), History(block.convolution.kernel_size - 1))
            for block in self._blocks()
        ]

    def step(self, features: Tensor, overlap: int, caches: list[BlockCache]) -> Tensor:
        """Encode a stream's next chunk and update `caches`. The features begin `overlap` frames before the chunk."""
        x, _ = self.embed(features, torch.full(features.shape[:1], features.shape[1], device=features.device))
        return self.step_blocks(x[:, overlap:], caches)

    def step_blocks(self, x: Tensor, caches: list[BlockCache], absent: Tensor | None = None) -> Tensor:
        """As `step`, given the output of `embed`. `absent` (B, keys) is true on cached frames that are mere filling."""
        past = len(caches[0].attention.keys_and_values)
        keys = torch.arange(past + x.shape[1], device=x.device)
        hidden = self._outside_window(keys[past:, None], keys)
        if absent is not None:
            hidden = hidden | absent[:, None, None, :]
        for block, cache in zip(self._blocks(), caches, strict=True):
            x = block.step(x, hidden, cache)
        return x

    def _blocks(self) -> Iterable[ConformerBlock]:
        return cast(Iterable[ConformerBlock], self.blocks)

    def embed(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The first block's input, and its lengths."""
        x, lengths = self.subsampling(features, lengths)
        return self.dropout(x * self.dim**0.5 if self.scale_input else x), lengths

    def _hidden_keys(self, padding: Tensor, chunk: int | Tensor | None) -> Tensor:
        """(B, 1, T or 1, T), true where a query may not see a key."""
        hidden = padding[:, None, None, :]
        if self.attention_window is None and chunk is None:
            return hidden
        keys = torch.arange(padding.shape[1], device=padding.device)
        queries = keys[:, None]
        out_of_reach = self._outside_window(queries, keys)
        if chunk is not None:
            assert self.left_context is not None
            out_of_reach = out_of_reach | outside_chunk(queries, keys, chunk, self.left_context)
        # Padding keeps sight of itself, since a softmax over nothing is undefined.
        return (hidden | out_of_reach) & (queries != keys)

    def _outside_window(self, queries: Tensor, keys: Tensor) -> Tensor:
        if self.attention_window is None:
            return torch.zeros_like(keys, dtype=torch.bool)
        return (queries - keys).abs() > self.attention_window
