"""AdamW with a linear warm-up and a cosine decay."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from seqtrain.ops import RowwiseAdamW, sparse_tables


@dataclass(frozen=True)
class Optimization:
    """The `optim` settings. See `conf/optim/adamw.yaml`."""

    lr: float
    betas: Sequence[float]
    weight_decay: float
    warmup_share: float
    final_lr_share: float
    average_decay: float

    def __post_init__(self) -> None:
        for name in ("lr", "warmup_share", "final_lr_share", "average_decay"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise ValueError(f"{name} must lie between 0 and 1, not {value}")
        if not 0 <= self.weight_decay * (self.lr or 1) <= 1:  # or a step would flip the weights' signs
            raise ValueError(f"weight_decay must lie between 0 and 1 / lr, not {self.weight_decay}")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {self.betas}")

    def optimizer(
        self, model: nn.Module, rates: Mapping[nn.Parameter, float] | None = None, *, fused: bool
    ) -> Optimizer:
        """Only matrices and kernels decay: biases and the norms' gains do not. `rates` replace `lr` for some.

        Frozen parameters are included, and have no state until they first get a gradient.
        """
        members: dict[tuple[float, float], list[nn.Parameter]] = {(self.lr, self.weight_decay): []}
        for name, parameter in model.named_parameters():
            decay = self.weight_decay if parameter.ndim > 1 and not name.endswith("bias") else 0.0
            members.setdefault(((rates or {}).get(parameter, self.lr), decay), []).append(parameter)
        groups = [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in members.items()]
        betas = float(self.betas[0]), float(self.betas[1])
        if sparse_tables(model):  # this one leaves unscaling to the scaler, so it can always fuse
            return RowwiseAdamW(groups, lr=self.lr, betas=betas)
        return AdamW(groups, lr=self.lr, betas=betas, fused=fused)

    def schedule(self, optimizer: Optimizer, total_steps: int) -> LambdaLR:
        warmup_steps = round(self.warmup_share * total_steps)

        def lr_share(step: int) -> float:
            if step < warmup_steps:
                return (step + 1) / warmup_steps
            progress = (step - warmup_steps) / max(1, total_steps - warmup_steps)
            return self.final_lr_share + (1 - self.final_lr_share) * (1 + math.cos(math.pi * progress)) / 2

        return LambdaLR(optimizer, lr_share)
