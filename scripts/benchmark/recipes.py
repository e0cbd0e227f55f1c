"""What the benchmarks of whole training steps share."""

import functools
from pathlib import Path
from typing import Any

import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from torch import Tensor, nn

import seqtrain
from seqtrain.training.captured_steps import CapturedSteps
from seqtrain.training.gradient import StepGradient, backpropagate
from seqtrain.training.optimization import Optimization


def training_settings(*overrides: str) -> Any:
    with initialize_config_dir(str(Path(seqtrain.__file__).parent / "conf"), version_base="1.3"):
        return OmegaConf.to_container(compose("train", ["run_dir=unused", *overrides]), resolve=True)


class TrainingStep:
    """The forward and backward pass, in bfloat16 on a GPU, then clipping and fused AdamW, as the trainer does them."""

    def __init__(self, task: nn.Module, optimization: Optimization, batch: Any, graphs: bool = True) -> None:
        self.task, self.batch, self._on_gpu = task, batch, batch[0].is_cuda
        self._optimizer, self._gradient = optimization.optimizer(task, fused=True), StepGradient(task)
        self._call = CapturedSteps(task) if graphs and self._on_gpu else functools.partial(backpropagate, task)

    def __call__(self) -> list[Tensor]:
        self._gradient.clear()
        with torch.autocast(self.batch[0].device.type, torch.bfloat16, enabled=self._on_gpu):
            costs, tokens = self._call(self.batch)
        self._gradient.count(costs["loss"], tokens)
        self._gradient.finish()
        self._gradient.clip(1.0)
        self._optimizer.step()
        return [costs["loss"] / tokens]
