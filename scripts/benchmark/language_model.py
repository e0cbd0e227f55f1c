"""A whole training step of `lm_enwik8`, beside the same model, dense, in stock PyTorch under `torch.compile`."""

import gc
import sys
import time
from collections.abc import Iterator

import torch
from harness import Case, relative_error
from recipes import TrainingStep, training_settings
from stock_language_model import StockLanguageModel

from seqtrain.data.sampler import BatchPlan
from seqtrain.training.tasks import new_task

_CPU_SIZES = "model.layers=2", "model.context=256"  # enough to show that the benchmark runs


class _Step(TrainingStep):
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
