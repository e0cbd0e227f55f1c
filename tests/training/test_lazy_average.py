import pytest
import torch
from torch import nn
from torch.testing import assert_close

from seqtrain.ops import EmbeddingBag, RowwiseAdamW
from seqtrain.training.averaging import WeightAverage
from tests.ops.rowwise.cases import never_waiting_for_the_gpu


class Training:
    """Keeps the dense average of a table, in float64, beside the lazy one."""

    def __init__(self, device, decay=0.8, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.layer = EmbeddingBag(40, 3, sparse=True, device=device, dtype=dtype, **options)
        self.table, self.steps = self.layer.weight, 0
        self.optimizer = RowwiseAdamW([self.table], lr=0.3)
        self.average = WeightAverage(nn.ModuleDict({"table": self.layer, "tied": self.layer}), decay)
        self.expected = self.table.detach().double()

    def run(self, steps, as_matrix=False):
        for _ in range(steps):
            for rows in torch.randint(40, (2, 1, 3)).to(self.table.device):
                self.layer(rows).sum().backward()
            if as_matrix:
                self.table.grad = self.table.grad.to_dense() + 1
            self.average.before_step()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.steps += 1
            self.average.update(self.steps)
            decay = min(self.average.decay, (1 + self.steps) / (10 + self.steps))
            self.expected = decay * self.expected + (1 - decay) * self.table.detach().double()

    def assert_is_the_average(self, actual):
        assert_close(actual.detach(), self.expected.float())


@pytest.mark.parametrize(
    "options", [{}, {"decay": 0}, {"decay": 0.999}, {"dtype": torch.bfloat16}, {"max_norm": 0.5}], ids=str
)
def test_it_equals_the_dense_average_whenever_it_is_read(device, options):
    training = Training(device, **options)
    for steps in (0, 1, 30, 0, 25):
        training.run(steps)
        training.assert_is_the_average(training.average.weights["table.weight"])


def test_a_dense_gradient_moves_every_row(device):
    training = Training(device)
    for as_matrix in (False, True, False):
        training.run(4, as_matrix)
    training.assert_is_the_average(training.average.weights["tied.weight"])


def test_it_swaps_in_and_back(device):
    training = Training(device)
    for _ in range(3):
        training.run(8)
        live = training.table.detach().clone()
        training.average.swap()
        training.assert_is_the_average(training.table)
        training.average.swap()
        assert torch.equal(training.table, live)


def test_a_step_leaves_the_other_rows_alone(device):
    training = Training(device)
    training.run(20)
    stored, _ = training.average.state_dict()["tensors"]["table.weight"]
    before = stored.clone()
    training.run(1)
    assert 0 < (stored != before).any(1).sum() <= 6


@pytest.mark.cuda
def test_a_step_does_not_wait_for_the_gpu():
    training = Training("cuda")
    training.layer(torch.tensor([[1, 2]], device="cuda")).sum().backward()
    with never_waiting_for_the_gpu():
        training.average.before_step()
        training.average.update(1)
