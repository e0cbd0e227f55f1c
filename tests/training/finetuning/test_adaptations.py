import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from seqtrain.training.averaging import WeightAverage
from seqtrain.training.finetuning.freezing import Freezing
from seqtrain.training.finetuning.lora import Lora
from seqtrain.training.finetuning.pruning import Pruning
from tests.models.tiny import random_audio, tiny_transducer
from tests.models.tiny_language_model import random_labels, tiny_language_model


def loss(model, device="cpu"):
    targets, lengths = torch.tensor([[1, 2, 3], [4, 5, 0]], device=device), torch.tensor([3, 2], device=device)
    return model(*random_audio([3000, 2000], device), targets, lengths)["loss"]


def test_a_frozen_encoder_keeps_its_statistics_and_needs_no_backward_pass():
    model = tiny_transducer()
    before, freezing = copy.deepcopy(model.encoder.state_dict()), Freezing(model, model.encoder.parameters(), 2)
    assert not model.train().encode(*random_audio([3000]))[0].requires_grad
    assert_close(model.encoder.state_dict(), before, rtol=0, atol=0)
    assert [freezing.after_step(step, 9) for step in (1, 2, 3)] == [False, True, False]
    loss(model).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert model.encoder.blocks[0].convolution.norm.num_batches_tracked == 1


def test_the_average_takes_in_what_is_unfrozen():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1))
    whole, freezing = WeightAverage(model, 0.5), Freezing(model, [model[0].weight, model[1].bias], 3)
    average, optimizer = WeightAverage(model, 0.5), torch.optim.SGD(model.parameters(), 0.1)
    assert list(average.weights) == ["1.weight"]
    for step in range(1, 8):
        optimizer.zero_grad()
        model(torch.tensor([step % 4])).sum().backward()
        whole.before_step()
        average.before_step()
        optimizer.step()
        whole.update(step)
        average.update(step)
        if freezing.after_step(step, 8):
            average.cover(model)
    assert_close(average.weights, whole.weights)


def test_adapters_start_at_nothing_all_learn_and_merge_into_an_ordinary_model(device):
    model, plain = tiny_transducer().to(device), tiny_transducer().to(device)
    lora = Lora(model, layers="*", rank=2, alpha=3)
    assert_close(loss(model, device), loss(plain, device))
    loss(model, device).backward()
    for name, parameter in model.named_parameters():
        if name.endswith("base.weight"):
            assert parameter.grad is None
        elif name.endswith("lora_up"):  # the joint's too, whose matrix the fused loss reads
            assert parameter.grad.any(), name
            nn.init.normal_(parameter, std=0.1)
    plain.load_state_dict(lora.ordinary_weights(model.state_dict()))
    assert loss(model, device).item() == pytest.approx(loss(plain, device).item(), rel=1e-3)


@pytest.mark.parametrize("start", [1, 0.5])
def test_pruning_follows_its_schedule_and_every_snapshot_computes_the_same(start, device):
    model, labels = tiny_language_model(feed_forward={"density": start, "block_size": 16}), random_labels(2, 9)
    expected = model(labels)
    pruning = Pruning(model, density=0.25, block_size=16, end_share=0.7, every_n_steps=2)
    assert_close(model(labels), expected)
    model, labels, densities = model.to(device), labels.to(device), []
    for step in range(1, 9):
        pruning.after_step(step, 10)
        assert pruning.is_complete == (step >= 7)
        saved = tiny_language_model().to(device)
        saved.load_state_dict(pruning.ordinary_weights(model.state_dict()))
        assert_close(saved(labels), model(labels))
        densities.append(saved.blocks[1].feed_forward.output.layout.density)
    wanted = [0.25 + (start - 0.25) * (1 - step / 7) ** 3 for step in (0, 2, 2, 4, 4, 6, 7, 7)]
    assert densities == pytest.approx(wanted, abs=0.5 / 64)
