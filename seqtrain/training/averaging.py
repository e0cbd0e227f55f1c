"""An exponential moving average of a model's weights."""

import torch
from torch import Tensor, nn


class WeightAverage:
    """Covers parameters and floating-point buffers. An update is one fused call and never waits for the device."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._live = {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
        self.weights: dict[str, Tensor] = {name: tensor.clone() for name, tensor in self._live.items()}

    def update(self, step: int) -> None:
        # Early on, the average spans the last ninth of the run, and so forgets the random start.
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.weights.values()), list(self._live.values()), 1 - decay)

    def swap(self) -> None:
        """Exchange the model's weights with the averaged ones; a second call undoes it."""
        for name, live in self._live.items():
            previous = live.clone()
            live.copy_(self.weights[name])
            self.weights[name] = previous
