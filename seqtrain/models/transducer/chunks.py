"""The chunks in which a streaming encoder hears its input, with a random size in training (Zhang et al., 2020)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from seqtrain.models.checks import check_rates

_LONGEST_MS = 60_000
_WHOLE_RECORDING = 1 << 30  # frames


def outside_chunk(queries: Tensor, keys: Tensor, chunk: int | Tensor, left_context: int) -> Tensor:
    """True where a key's frame lies neither in the query's chunk nor among the `left_context` frames before it."""
    start = queries // chunk * chunk
    return (keys < start - left_context) | (keys >= start + chunk)


class Chunks(nn.Module):
    """A batch trains with the full context at odds of `full_context_share`, and otherwise with one of `sizes_ms`."""

    _sizes: Tensor

    def __init__(
        self,
        frame_ms: float,
        *,
        sizes_ms: Sequence[int] = (80, 160, 320, 640, 1280),
        left_context_ms: int = 2560,
        full_context_share: float = 0.25,
    ) -> None:
        super().__init__()
        if not isinstance(sizes_ms, list | tuple) or not sizes_ms:
            raise ValueError(f"chunks.sizes_ms must be a list such as [160,640], not {sizes_ms!r}")
        if not 0 <= left_context_ms <= _LONGEST_MS:
            raise ValueError(f"chunks.left_context_ms must lie between 0 and {_LONGEST_MS}, not {left_context_ms}")
        check_rates(**{"chunks.full_context_share": full_context_share})
        self.frame_ms, self.full_context_share = frame_ms, full_context_share
        self.left_context = round(left_context_ms / frame_ms)
        self.register_buffer("_sizes", torch.tensor([self.frames(size) for size in sizes_ms]), persistent=False)
        self.sizes_ms = sorted(set(sizes_ms))

    @property
    def usual_ms(self) -> int:
        """The middle one of the sizes."""
        return self.sizes_ms[(len(self.sizes_ms) - 1) // 2]

    def frames(self, chunk_ms: int) -> int:
        """The number of encoder frames in a chunk."""
        if type(chunk_ms) is int and 0 < chunk_ms <= _LONGEST_MS:
            frames = round(chunk_ms / self.frame_ms)
            if math.isclose(frames * self.frame_ms, chunk_ms, rel_tol=0.005):  # a hop is rounded to whole samples
                return frames
        raise ValueError(
            f"a chunk must last a whole number (an int) of milliseconds, up to {_LONGEST_MS}, and a multiple of the "
            f"model's frame of {self.frame_ms:.3g} ms, not {chunk_ms!r}"
        )

    def draw(self) -> Tensor:
        """A size in frames, of shape (1,). It stays on the device, so that each replay of a CUDA graph draws anew."""
        device = self._sizes.device
        size = self._sizes[torch.randint(len(self._sizes), (1,), device=device)]
        return size.masked_fill(torch.rand(1, device=device) < self.full_context_share, _WHOLE_RECORDING)
