"""The shared training loop on a model with a sparse table, against a plain loop that averages the whole table."""

import copy
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from seqtrain.ops import EmbeddingBag, RowwiseAdamW, clip_grad_norm_, clip_grad_value_
from seqtrain.training.checkpoint import BEST, LAST, Checkpoint
from seqtrain.training.checkpoint_writer import BestCheckpoints, LastCheckpoint
from seqtrain.training.cluster.signals import StopSignals
from seqtrain.training.task import Task
from seqtrain.training.trainer import build_trainer

STEPS, ACCUMULATED, LIMIT, SCALE = 12, 2, 0.02, 32768.0
OPTIM = {"lr": 0.05, "betas": [0.9, 0.98], "weight_decay": 0.1, "warmup_share": 0.2, "final_lr_share": 0.1}
AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Batch(NamedTuple):
    rows: Tensor
    targets: Tensor
    indices: Tensor


class Regression(Task):
    can_capture = True  # a capture would fail on the sparse gradient

    def __init__(self, sparse=True):
        torch.manual_seed(0)
        model = nn.Sequential(EmbeddingBag(60, 8, sparse=sparse), nn.Linear(8, 1))
        config = {"optim": OPTIM | {"average_decay": 0.5}, "cuda_graphs": True, "compile": False, "seed": 0}
        super().__init__(
            model,
            Mock(state=dict),
            Mock(sets={"val": {}}, skipped=lambda _: [], largest_batches=list, digest=0),
            config,
        )

    def forward(self, batch):
        return {"loss": (self.model(batch.rows).float() - batch.targets).square().sum()}, batch.indices[-1] + 1

    def infer(self, batch):
        self.validated = copy.deepcopy(self.model.state_dict())
        return self.model(batch.rows)

    def metrics(self, split):
        return {"count": float(len(self.results[split]))}

    def rank(self, metrics):
        return -self.global_step

    initialize_from_data = write_results = describe_results = None


def batches():
    generator, count = torch.Generator().manual_seed(1), STEPS * ACCUMULATED
    rows, targets = torch.randint(60, (count, 4, 2), generator=generator), torch.randn(count, 4, 1, generator=generator)
    return [Batch(*pair, torch.arange(4)) for pair in zip(rows, targets, strict=True)]


def fit(task, data, folder, device, precision="32-true", **settings):
    settings |= {"accelerator": device.type, "devices": 1, "max_steps": STEPS, "accumulate_grad_batches": ACCUMULATED}
    settings |= {"val_check_interval": 10, "num_sanity_val_steps": 0, "enable_progress_bar": False}
    settings["precision"] = "32-true" if precision == "16-mixed" else precision
    last = LastCheckpoint(folder, StopSignals(), every_n_steps=5, every_minutes=10)
    trainer = build_trainer(settings, callbacks=[last, BestCheckpoints(folder, keep_best=1)])
    if precision == "16-mixed":  # by hand, since on a CPU Lightning would turn it into bfloat16
        trainer.strategy.precision_plugin = MixedPrecision(
            precision, device.type, torch.amp.GradScaler(device.type, SCALE)
        )
    trainer.fit(task, *(DataLoader(part, batch_size=None) for part in (data, data[:1])))
    return trainer


def plain_loop(data, device, precision, clip):
    task, scaler = (
        Regression(sparse=False).to(device),
        torch.amp.GradScaler(device.type, SCALE, enabled=precision == "16-mixed"),
    )
    table, head = task.model
    optimizer = RowwiseAdamW(
        [{"params": [table.weight, head.weight]}, {"params": [head.bias], "weight_decay": 0}],
        OPTIM["lr"],
        OPTIM["betas"],
        weight_decay=OPTIM["weight_decay"],
    )
    schedule, average = task.optimization.schedule(optimizer, STEPS), copy.deepcopy(task.model.state_dict())
    unit = 1024 if precision == "16-mixed" else 1
    for step in range(1, STEPS + 1):
        for batch in data[(step - 1) * ACCUMULATED : step * ACCUMULATED]:
            with torch.autocast(device.type, AUTOCAST[precision], enabled=precision != "32-true"):
                costs, tokens = task(Batch(*(tensor.to(device) for tensor in batch)))
            scaler.scale(costs["loss"] / unit).backward()
        for parameter in task.parameters():
            parameter.grad *= unit / tokens / ACCUMULATED
        scaler.unscale_(optimizer)
        table.weight.grad = table.weight.grad.to_sparse(1)
        if clip:
            {"norm": clip_grad_norm_, "value": clip_grad_value_}[clip](task.parameters(), LIMIT)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        for name, live in task.model.state_dict().items():
            average[name].lerp_(live, 1 - min(0.5, (1 + step) / (10 + step)))
    return task.model.state_dict(), average


@pytest.mark.parametrize("clip", [None, "norm", "value"])
@pytest.mark.parametrize("precision", AUTOCAST)
def test_the_trainer_matches_a_plain_loop(device, precision, clip, tmp_path):
    data, task = batches(), Regression()
    if precision == "16-mixed":
        data[6].targets.mul_(1e6)  # overflows, so that the scaler skips a step
    trainer = fit(
        task, data, tmp_path, device, precision, gradient_clip_val=LIMIT if clip else None, gradient_clip_algorithm=clip
    )
    weights, average = plain_loop(data, device, precision, clip)
    assert_close(task.model.state_dict(), weights, check_device=False)
    assert_close(task.validated, average)
    for name in (BEST, LAST):
        assert_close(Checkpoint.read(tmp_path / name).weights, average, check_device=False)
    assert trainer.optimizers[0].state[task.model[0].weight]["step"] == STEPS - (precision == "16-mixed")


def test_a_model_without_a_sparse_table_keeps_torchs_optimizer(tmp_path):
    trainer = fit(Regression(sparse=False), batches(), tmp_path, torch.device("cpu"))
    assert type(trainer.optimizers[0]) is torch.optim.AdamW
