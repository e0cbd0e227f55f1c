"""Normalisation without parameters, for an input that a projection or a dot product follows."""

import torch
from torch import Tensor
from torch.nn import functional as F


def unit_rms(x: Tensor) -> Tensor:
    """Over the last dimension, and in the type of `x`."""
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, [x.shape[-1]], eps=1e-6)
