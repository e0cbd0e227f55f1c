import functools

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from seqtrain.data.speech_dataset import SpeechBatch
from seqtrain.training.captured_steps import CapturedSteps
from seqtrain.training.gradient import StepGradient, backpropagate
from tests.models.tiny import VOCAB_SIZE, random_audio, tiny_transducer

STREAMING = {"streaming": True, "chunks": {"sizes_ms": [80], "left_context_ms": 240, "full_context_share": 0}}
MODELS = {
    "plain": {},
    "lstm": {"predictor": "lstm", "encoder": {"attention_window": 2}, "fastemit_lambda": 0.01},
    "nemo": {"features": {"kind": "nemo"}, "encoder": {"subsampling": 8}, "joint": {"durations": [0, 1, 2]}},
    "streaming": STREAMING,
}


class Task(nn.Module):
    """Without chance, unless `options` bring it."""

    def __init__(self, device, encoder=None, **options):
        super().__init__()
        self.model = tiny_transducer(ctc_weight=0.3, encoder={"dropout": 0.0} | (encoder or {}), **options)
        self.model.to(device).train().spec_augment.eval()
        self.gradient = StepGradient(self)

    def forward(self, batch):
        return self.model(*batch[:4]), batch.target_lengths.sum()

    def gradient_of(self, batch, call=None, autocast=False):
        self.gradient.clear()
        with torch.autocast(batch.audio.device.type, torch.bfloat16, enabled=autocast):
            (call or functools.partial(backpropagate, self))(batch)
        return torch.cat([parameter.grad.flatten() for parameter in self.parameters()])


def batch(device, seed, items=3, samples=7480):
    generator = torch.Generator().manual_seed(seed)
    lengths = [samples, *torch.randint(900, samples, (items - 1,), generator=generator).tolist()]
    targets = torch.randint(VOCAB_SIZE, (items, 4), generator=generator).to(device)
    counts = torch.randint(5, (items,), generator=generator).to(device)
    return SpeechBatch(*random_audio(lengths, device), targets, counts, counts)


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_replayed_steps_give_the_plain_gradient(model, autocast):
    task = Task("cuda", **MODELS[model])
    captured = CapturedSteps(task)
    for seed in range(8):
        inputs = batch("cuda", seed, items=2 + seed % 2)
        actual, expected = (task.gradient_of(inputs, call, autocast) for call in (captured, None))
        assert (actual - expected).norm() < (1e-2 if autocast else 1e-4) * expected.norm()


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{"encoder": {"dropout": 0.2}}, {"joint": {"dropout": 0.2}}])
def test_each_replay_draws_anew(options):
    task = Task("cuda", **options)
    captured = CapturedSteps(task)
    *_, one, other = (task.gradient_of(batch("cuda", 0), captured) for _ in range(3))
    assert (one - other).norm() > 1e-2 * one.norm()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["plain", "streaming"])
def test_one_compilation_serves_every_layer_and_shape(device, model):
    torch.compiler.reset()
    counters.clear()
    eager, compiled = Task(device, **MODELS[model]), Task(device, **MODELS[model])
    compiled.model.compile_training()
    call = CapturedSteps(compiled) if device.type == "cuda" else None
    for seed, (items, samples) in enumerate([(3, 7480), (5, 12600)] * 3):
        inputs = batch(device, seed, items, samples)
        actual, expected = compiled.gradient_of(inputs, call), eager.gradient_of(inputs)
        assert (actual - expected).norm() < 1e-4 * expected.norm()
    with torch.no_grad():
        compiled.eval()(batch(device, 0, 1))
    assert counters["stats"]["unique_graphs"] == 1
