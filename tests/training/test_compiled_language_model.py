import functools
import itertools

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from seqtrain.data.windows import WindowBatch
from seqtrain.training.captured_steps import CapturedSteps
from seqtrain.training.gradient import StepGradient, backpropagate
from seqtrain.training.language_task import LanguageTask
from tests.models.tiny_language_model import MEMORY, PATTERNS, random_labels, tiny_language_model

MIXED = {"layers": 4, "patterns": list(PATTERNS.values())}


class Task(nn.Module):
    forward = LanguageTask.forward

    def __init__(self, device, compiled, **options):
        super().__init__()
        self.model = tiny_language_model(**options).train().to(device)
        if compiled:
            self.model.compile_training()
        self.gradient = StepGradient(self)


@pytest.fixture(autouse=True)
def forget_compilations():
    torch.compiler.reset()
    counters.clear()


def batch(device, seed=0):
    rows = torch.zeros(2, device=device)
    return WindowBatch(random_labels(2, 41, device=device, seed=seed), rows, rows)


def gradient(task, batch, call=None, autocast=False):
    task.gradient.clear()
    with torch.autocast(batch.labels.device.type, torch.bfloat16, enabled=autocast):
        (call or functools.partial(backpropagate, task))(batch)
    return torch.cat([parameter.grad.flatten() for parameter in task.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_all_layers_share_two_graphs_that_give_the_eager_gradient(checkpointing, device):
    options = MIXED | {"memory": {"layers": [1], **MEMORY}, "activation_checkpointing": checkpointing}
    eager, compiled = Task(device, False, **options), Task(device, True, **options)
    expected, actual = (gradient(task, batch(device)) for task in (eager, compiled))
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    with torch.no_grad():
        compiled.eval().model(random_labels(3, 7, device=device))
        compiled.model(random_labels(1, 9, device=device), compiled.model.new_caches())
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.slow
def test_a_whole_block_compiles_as_one_graph(device):
    block = tiny_language_model(memory={"layers": [0], **MEMORY}).blocks[0].to(device)
    x, upstream = torch.randn(2, 40, 64, device=device, requires_grad=True), torch.randn(2, 40, 64, device=device)
    (actual,), (expected,) = (
        torch.autograd.grad(call(x), x, upstream) for call in (torch.compile(block, fullgraph=True), block)
    )
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_checkpointing_replays_compiled_dropout(device):
    def with_dropout(checkpointing):
        task = Task(device, True, dropout=0.2, activation_checkpointing=checkpointing)
        return gradient(task, batch(device), autocast=True)

    expected = with_dropout(False)
    assert (with_dropout(True) - expected).norm() < 1e-2 * expected.norm()
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_replayed_steps_give_the_plain_gradient_and_compile_nothing(compiled, checkpointing):
    task = Task("cuda", compiled, **MIXED, memory={"layers": [1], **MEMORY}, activation_checkpointing=checkpointing)
    captured = CapturedSteps(task)
    replayed = [gradient(task, batch("cuda", seed), captured, autocast=True) for seed in range(3)]
    assert counters["stats"]["unique_graphs"] == 2 * compiled
    for seed, actual in enumerate(replayed):
        expected = gradient(task, batch("cuda", seed), autocast=True)
        assert (actual - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_replay_draws_its_dropout_anew(compiled):
    task = Task("cuda", compiled, dropout=0.2)
    captured = CapturedSteps(task)
    gradients = [gradient(task, batch("cuda"), captured) for _ in range(4)]
    assert all((one - other).norm() > 1e-2 * one.norm() for one, other in itertools.combinations(gradients, 2))
