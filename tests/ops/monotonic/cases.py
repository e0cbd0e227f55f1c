"""Random monotonic problems with NaN in their padding."""

import torch

from tests.ops.comparison import is_padding

# Either side of each width at which the CUDA kernels divide a row differently.
SOURCES = [1, 7, 8, 9, 40, 256, 257, 1000, 4096, 4099, 8200]


def padded(tensor, lengths):
    if lengths is None:
        return tensor
    return tensor.masked_fill(is_padding(lengths.view(-1, *[1] * (tensor.dim() - 2)), tensor.shape[-1]), torch.nan)


def spread_probabilities(shape, device):
    """Near target / source, so that mass reaches the last column. Ordinary ones would leave most of a row at zero."""
    typical = shape[-2] / (shape[-2] + shape[-1] - 1)
    return typical * (1 + (1 - typical) * (2 * torch.rand(shape, device=device) - 1))


def some_lengths(sources, device, dtype=torch.int64):
    return torch.tensor([sources, (sources + 1) // 2, sources - 1], device=device, dtype=dtype)
