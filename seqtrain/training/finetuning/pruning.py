"""Gradual pruning of a language model's feed-forward blocks (Zhu and Gupta, 2017)."""

import logging
import math

import torch
from torch import Tensor, nn

from seqtrain.models.sparse_transformer.feed_forward import FeedForward
from seqtrain.ops import BlockSparseLinear
from seqtrain.training.finetuning.adaptation import Adaptation

log = logging.getLogger(__name__)


class Pruning(Adaptation):
    """The `finetune.prune` settings. Each matrix loses its blocks of least norm, quickly at first and then slowly.

    A block goes when its gate is set to zero, which changes no shape, so the optimizer, the weight average and compiled
    or captured steps carry on. The gates do not train. Checkpoints hold only the blocks that remain, and no gates.
    """

    def __init__(
        self, model: nn.Module, *, density: float, block_size: int, end_share: float, every_n_steps: int
    ) -> None:
        if not 0 < end_share <= 1 or every_n_steps < 1:
            raise ValueError(
                f"end_share ({end_share}) must lie in (0, 1], and every_n_steps ({every_n_steps}) be positive"
            )
        owners = {name: module for name, module in model.named_modules() if isinstance(module, FeedForward)}
        if not owners:
            raise ValueError("only a language model can be pruned")
        first = next(iter(owners.values())).input
        self._start = first.layout.density if isinstance(first, BlockSparseLinear) else 1.0
        if not 0 < density < self._start:
            raise ValueError(f"density must lie between 0 and the checkpoint's, {self._start:g}, not {density}")
        with torch.device("meta"):  # refuses sizes that the saved model could not be built with
            FeedForward(first.in_features, density=density, block_size=block_size)
        self._final, self._end_share, self._every_n_steps = density, end_share, every_n_steps
        self.is_complete = False
        self._layers = {}
        for name in (f"{owner}.{side}" for owner in owners for side in ("input", "output")):
            self._layers[name] = _gated(model.get_submodule(name), block_size, self._start)
            model.set_submodule(name, self._layers[name])

    def after_step(self, step: int, total_steps: int) -> bool:
        end = math.ceil(self._end_share * total_steps)
        if self.is_complete or (step < end and step % self._every_n_steps):
            return False
        self.is_complete = step >= end
        for layer in self._layers.values():
            layer.prune(self._final + (self._start - self._final) * max(0, 1 - step / end) ** 3)
        if self.is_complete:
            log.info("Step %d: pruned to a density of %g", step, self._final)
        return False

    def ordinary_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = dict(weights)
        for name, layer in self._layers.items():
            kept, mask = weights.pop(f"{name}.gate") != 0, layer.layout.mask
            weights[f"{name}.weight"] = weights[f"{name}.weight"][kept]
            weights[f"{name}.mask"] = mask.masked_scatter(mask, kept.cpu())
        return weights

    def remove(self) -> None:
        if not self.is_complete:
            log.warning("Training stopped before pruning reached a density of %g", self._final)
        for layer in self._layers.values():
            layer.compact()
            layer.gate = None


def _gated(layer: nn.Module, block_size: int, density: float) -> BlockSparseLinear:
    dense = layer.to_dense() if isinstance(layer, BlockSparseLinear) else layer
    assert isinstance(dense, nn.Linear)
    gated = BlockSparseLinear.from_dense(dense, block_size, density, gated=True)
    assert gated.gate is not None
    gated.gate.requires_grad_(False)
    return gated
