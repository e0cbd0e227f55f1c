"""Carries an offline speech encoder's convolutions over to a streaming one."""

from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.data.errors import InputError
from seqtrain.models.transducer.conformer import Convolution


def causal_kernels(source: nn.Module, target: nn.Module) -> dict[str, Tensor]:
    """The kernels of `source` that are causal only in `target`: each tap keeps its frame, and those ahead are lost."""
    new = {name: module for name, module in target.named_modules() if isinstance(module, Convolution)}
    kernels = {}
    for name, old in source.named_modules():
        if isinstance(old, Convolution) and name in new and old.causal != new[name].causal:
            if old.causal:
                raise InputError("a streaming model stays one, and serves offline use too: leave out model.streaming")
            half = old.kernel_size // 2
            kernels[f"{name}.depthwise.weight"] = F.pad(old.depthwise.weight.detach(), (half, -half))
    return kernels
