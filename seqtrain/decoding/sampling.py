"""Draws a label from a model's prediction."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from seqtrain.data.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """The `decoding` settings of a language model. See `conf/experiment/lm.yaml`."""

    max_tokens: int = 500
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, value in {"max_tokens": self.max_tokens, "top_k": self.top_k, "seed": self.seed or 0}.items():
            if not isinstance(value, int) or not 0 <= value < 2**63:
                raise InputError(f"decoding.{name} must be a whole number of at least 0, not {value!r}")
        if not isinstance(self.temperature, int | float) or not self.temperature >= 0:
            raise InputError(f"decoding.temperature must be a number of at least 0, not {self.temperature!r}")
        if not isinstance(self.top_p, int | float) or not 0 < self.top_p <= 1:
            raise InputError(f"decoding.top_p must be above 0 and at most 1, not {self.top_p!r}")

    def changed(self, options: Mapping[str, Any]) -> "Sampling":
        if unknown := options.keys() - vars(self).keys():
            raise InputError(f"a language model has no setting decoding.{min(unknown)}, only {', '.join(vars(self))}")
        return replace(self, **options)

    def new_generator(self) -> torch.Generator:
        generator = torch.Generator()
        return generator.manual_seed(generator.seed() if self.seed is None else self.seed)

    def draw(self, logits: Tensor, generator: torch.Generator) -> int:
        """On the CPU, so that a seed means the same on every device."""
        ranked, labels = logits.to("cpu", torch.float64).sort(descending=True, stable=True)
        if self.temperature == 0:
            return int(labels[0])
        probabilities = ((ranked[: self.top_k or None] - ranked[0]) / self.temperature).softmax(0)
        needed = probabilities.cumsum(0) - probabilities < self.top_p
        return int(labels[torch.multinomial(probabilities * needed, 1, generator=generator)])
