"""Low-rank adaptation (Hu et al., 2021).

`peft` does not fit: the fused transducer loss reads a layer's `weight`, which there leaves out the adapter.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.training.finetuning.adaptation import Adaptation
from seqtrain.training.finetuning.patterns import Patterns, select


class LoraLinear(nn.Module):
    """A linear layer whose frozen matrix has `scale * lora_up @ lora_down` added. That starts at zero."""

    def __init__(self, base: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.in_features, self.out_features = base.in_features, base.out_features
        base.weight.requires_grad_(False)
        bound = base.in_features**-0.5
        self.lora_down = nn.Parameter(base.weight.new_empty(rank, base.in_features).uniform_(-bound, bound))
        self.lora_up = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x).add(F.linear(F.linear(x, self.lora_down), self.lora_up), alpha=self.scale)

    @property
    def weight(self) -> Tensor:
        """For an op that takes the matrix in place of calling the layer."""
        return self.merged(self.base.weight, self.lora_down, self.lora_up)

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    def merged(self, matrix: Tensor, down: Tensor, up: Tensor) -> Tensor:
        with torch.autocast(matrix.device.type, enabled=False):
            return torch.addmm(matrix, up, down, alpha=self.scale)


class Lora(Adaptation):
    """The `finetune.lora` settings. Checkpoints hold each adapter merged into its matrix."""

    def __init__(self, model: nn.Module, *, layers: Patterns, rank: int, alpha: float) -> None:
        if rank < 1 or not alpha > 0:
            raise ValueError(f"rank ({rank}) and alpha ({alpha}) must be positive")
        linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        names = select("lora.layers", layers, linears, "dense linear layer")
        self._model = model
        self._layers = {name: LoraLinear(linears[name], rank, alpha / rank) for name in names}
        for name, layer in self._layers.items():
            model.set_submodule(name, layer)

    @torch.no_grad()
    def ordinary_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = dict(weights)
        for name, layer in self._layers.items():
            parts = [weights.pop(f"{name}.{part}") for part in ("base.weight", "lora_down", "lora_up")]
            weights[f"{name}.weight"] = layer.merged(*parts)
            if layer.bias is not None:
                weights[f"{name}.bias"] = weights.pop(f"{name}.base.bias")
        return weights

    def remove(self) -> None:
        for name, layer in self._layers.items():
            self._model.set_submodule(name, layer.base)
