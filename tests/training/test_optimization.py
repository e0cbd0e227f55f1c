import pytest
import torch

from seqtrain.training.averaging import WeightAverage
from seqtrain.training.gradient import StepGradient
from seqtrain.training.optimization import Optimization
from tests.models.tiny import tiny_transducer

OPTIMIZATION = Optimization(
    lr=0.01, betas=[0.9, 0.98], weight_decay=0.1, warmup_share=0.1, final_lr_share=0.2, average_decay=0
)


def test_the_rate_warms_up_then_decays():
    optimizer = OPTIMIZATION.optimizer(torch.nn.Linear(1, 1), fused=False)
    schedule, rates = OPTIMIZATION.schedule(optimizer, total_steps=100), []
    for _ in range(101):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert [rates[step] for step in (0, 4, 9, 55, 100)] == pytest.approx([0.001, 0.005, 0.01, 0.006, 0.002])


def test_only_matrices_and_kernels_decay():
    model = tiny_transducer()
    groups = OPTIMIZATION.optimizer(model, fused=False).param_groups
    decay = {id(parameter): group["weight_decay"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert decay[id(parameter)] == (0.1 if name.endswith("weight") and "norm" not in name else 0), name


def test_the_average_follows_its_recurrence_and_swaps_back(device):
    model = torch.nn.BatchNorm1d(1).to(device)
    average, expected = WeightAverage(model, decay=0.5), 1.0
    for step in range(1, 15):
        torch.nn.init.constant_(model.weight, step)
        average.update(step)
        decay = min(0.5, (1 + step) / (10 + step))
        expected = decay * expected + (1 - decay) * step
    average.swap()
    assert model.weight.item() == pytest.approx(expected)
    average.swap()
    assert model.weight.item() == 14


def test_a_new_step_gradient_takes_over_from_an_earlier_one():
    """As after unfreezing, when the first parameter was training already."""
    model = torch.nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    StepGradient(model)
    gradient = StepGradient(model.requires_grad_())
    (loss := model(torch.ones(4, 2)).sum()).backward()
    gradient.count(loss.detach(), torch.tensor(4))
    gradient.finish()
    assert [parameter.grad.tolist() for parameter in model.parameters()] == [[[1, 1]], [1]]
