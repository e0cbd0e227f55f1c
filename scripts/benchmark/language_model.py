"""A whole training step of `lm_enwik8`, beside the same model, dense, in stock PyTorch under `torch.compile`."""

import gc
import sys
import time
from collections.abc import Iterator

import torch
from harness import Case, relative_error
from recipes import training_settings
from stock_language_model import StockLanguageModel
from torch import Tensor, nn

from seqtrain.data.sampler import BatchPlan
from seqtrain.data.windows import WindowBatch
from seqtrain.training.captured_steps import CapturedSteps
from seqtrain.training.optimization import Optimization
from seqtrain.training.runs import new_task

_CPU_SIZES = "model.layers=2", "model.context=256"  # enough to show that the benchmark runs


class _Step:
    """The forward and backward pass, replayed as a CUDA graph on a GPU, then clipping and fused AdamW."""

    def __init__(self, task: nn.Module, optimization: Optimization, batch: WindowBatch) -> None:
        self.task, self.batch, self.optimizer = task, batch, optimization.optimizer(task, fused=True)
        self.call = CapturedSteps(task) if batch.labels.is_cuda else task
        self.parameters = list(task.parameters())

    def __call__(self) -> list[Tensor]:
        with torch.autocast(self.batch.labels.device.type, torch.bfloat16, enabled=self.batch.labels.is_cuda):
            costs, tokens = self.call(self.batch)
        (loss := costs["loss"] / tokens).backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return [loss.detach()]

    def warm_up(self) -> None:
        start = time.perf_counter()
        for _ in range(3):  # to compile, to capture, and to replay
            self()[0].item()
        print(f"{type(self.task).__name__} warmed up in {time.perf_counter() - start:.1f} s", file=sys.stderr)


def _case(ours: _Step, stock: _Step) -> Case:
    def error() -> float:
        """Of a step's loss, once the weights have moved, against the uncompiled model's in float32."""
        gc.collect()  # the graphs of the row before
        ours.warm_up()
        stock.warm_up()
        with torch.no_grad():
            costs, tokens = ours.task.eval()(ours.batch)
        ours.task.train()
        return relative_error(ours(), [costs["loss"] / tokens])

    rows, width = ours.batch.labels.shape
    return Case(f"{rows} x {width - 1:,}", ours, error, 1e-2, {"Dense, torch.compile": stock})


def step_cases(device: torch.device) -> Iterator[Case]:
    plain = "data.train=demo:python", "model.token_dropout=0", "model.ngrams.dropout=0"  # so that a loss can be checked
    task = new_task(training_settings("experiment=lm_enwik8", *plain, *(() if device.type == "cuda" else _CPU_SIZES)))
    with device:
        stock = StockLanguageModel(task.model)
    task.to(device)
    for rows in (1, 4):
        windows = task.data.datasets["train"][BatchPlan(list(range(rows)), seed=0)]
        batch = windows._make(tensor.to(device) for tensor in windows)
        yield _case(_Step(task, task.optimization, batch), _Step(stock, task.optimization, batch))
