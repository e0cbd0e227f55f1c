"""What a layer remembers of a stream."""

import torch
from torch import Tensor


class History:
    """The last `size` frames of a sequence that arrives in chunks of shape (..., frames, channels)."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._frames: Tensor | None = None

    def __len__(self) -> int:
        return 0 if self._frames is None else self._frames.shape[-2]

    @property
    def frames(self) -> Tensor:
        """What is remembered, once there has been a chunk."""
        assert self._frames is not None
        return self._frames

    def extend(self, chunk: Tensor) -> Tensor:
        """The remembered frames, followed by the chunk's."""
        joined = chunk if self._frames is None else torch.cat([self._frames, chunk], dim=-2)
        self._frames = joined[..., max(0, joined.shape[-2] - self.size) :, :]
        return joined
