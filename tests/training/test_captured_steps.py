import functools

import pytest
import torch
from torch import nn

from seqtrain.data.parallel_module import ParallelBatch
from seqtrain.training.captured_steps import CapturedSteps
from seqtrain.training.gradient import StepGradient, backpropagate
from tests.models.tiny_translator import labels_of, random_sentences, tiny_translator

pytestmark = pytest.mark.cuda


class Task(nn.Module):
    def __init__(self, policy, **options):
        super().__init__()
        self.model = tiny_translator(policy, latency={"dal_weight": 0.1}, **options).float().train().cuda()

    def forward(self, batch):
        return self.model(batch.source, batch.target, batch.target_lengths), batch.target_lengths.sum()


def batches():
    """Two shapes in turn, with other contents each time."""
    (source, _), (target, lengths) = (labels_of(random_sentences(40, seed), "cuda") for seed in (0, 1))
    for rows in torch.arange(40).split([3, 5] * 5):
        yield ParallelBatch(source[rows], target[rows], lengths[rows], lengths[rows])


@pytest.mark.parametrize("autocast", [False, True])
def test_replayed_steps_train_as_plain_ones_do(autocast):
    def train(captured):
        task = Task({"sample": False, "warmup_share": 0.55}, dropout=0.0)
        gradient, optimizer, losses = StepGradient(task), torch.optim.SGD(task.parameters(), 0.1), []
        call = CapturedSteps(task) if captured else functools.partial(backpropagate, task)
        for step, batch in enumerate(batches()):
            task.model.policy.set_training_progress(step / 10)
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                costs, tokens = call(batch)
            gradient.count(costs["loss"], tokens)
            losses.append(costs["nll"])
            if step % 2:  # so that gradients accumulate
                gradient.finish()
                optimizer.step()
                gradient.clear()
        return torch.stack(losses), nn.utils.parameters_to_vector(task.parameters())

    for actual, expected in zip(train(True), train(False), strict=True):
        assert (actual - expected).norm() < (1e-2 if autocast else 1e-4) * expected.norm()


def test_each_replay_draws_anew():
    StepGradient(task := Task({}))
    call, batch = CapturedSteps(task), next(batches())
    assert len({call(batch)[0]["loss"].item() for _ in range(5)}) == 5
