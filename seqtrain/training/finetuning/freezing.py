"""Keeps some of a model as it was, for good or for the first steps."""

import logging
from collections.abc import Iterable
from typing import Any

from torch import nn

from seqtrain.training.finetuning.adaptation import Adaptation

log = logging.getLogger(__name__)


class Freezing(Adaptation):
    """Frozen parameters get no gradient, and a frozen batch norm keeps its statistics. Dropout goes on."""

    def __init__(self, model: nn.Module, parameters: Iterable[nn.Parameter], unfreeze_after: int | None) -> None:
        self._frozen = {parameter.requires_grad_(False) for parameter in parameters if parameter.requires_grad}
        self._unfreeze_after = unfreeze_after
        norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
        # A hook outlasts the calls to `train` that would undo `eval`.
        self._hooks = {
            norm: norm.register_forward_pre_hook(_keep_statistics)
            for norm in norms
            if self._frozen.issuperset(norm.parameters())
        }

    def after_step(self, step: int, total_steps: int) -> bool:
        if not self._frozen or self._unfreeze_after is None or step < self._unfreeze_after:
            return False
        log.info("Step %d: unfroze %d tensors", step, len(self._frozen))
        self.remove()
        return True

    def remove(self) -> None:
        for parameter in self._frozen:
            parameter.requires_grad_(True)
        for norm, hook in self._hooks.items():
            hook.remove()
            norm.train()
        self._frozen, self._hooks = set(), {}


def _keep_statistics(norm: nn.Module, _: Any) -> None:
    norm.eval()
