"""The reference against a listing of every path, so that the definition does not rest on another recurrence."""

import itertools

import pytest
import torch

from seqtrain.ops.rnnt import reference
from tests.ops.rnnt.cases import logit_case


def path_scores(logits, labels, durations, sigma, delay_penalty, t=0, u=0):
    frames, tokens = len(logits), logits.shape[-1] - len(durations or ())
    token = logits[t, u, :tokens].log_softmax(0) - sigma
    timing = dict(zip(durations or (), logits[t, u, tokens:].log_softmax(0), strict=True))
    arguments = (logits, labels, durations, sigma, delay_penalty)
    for step, score in (timing or {1: 0}).items():
        if t + step == frames and u == len(labels):
            yield token[-1] + score
        elif t < t + step < frames:
            yield from (token[-1] + score + rest for rest in path_scores(*arguments, t + step, u))
    for step, score in (timing or {0: 0}).items():
        if u < len(labels) and t + step < frames:
            here = token[labels[u]] + score + delay_penalty * ((frames - 1) / 2 - t)
            yield from (here + rest for rest in path_scores(*arguments, t + step, u + 1))


@pytest.mark.parametrize(("durations", "sigma"), [(None, 0), ([0, 1, 2], 0.1), ([1, 3], 0)])
def test_cost_sums_over_every_path(durations, sigma):
    for frames, labels in itertools.product([1, 2, 5], [0, 1, 3]):
        case = logit_case("cpu", [frames], [labels], 4, torch.float64, durations=durations)
        scores = torch.tensor(list(path_scores(case[0][0], case[1][0], durations, sigma, 0.3)), dtype=torch.float64)
        cost = reference.rnnt_costs(*case, durations=durations, sigma=sigma, delay_penalty=0.3)
        torch.testing.assert_close(cost[0], -scores.logsumexp(0))


def test_dropout_mask_has_the_right_rate_and_no_correlation():
    shape = (4, 40, 30, 128)
    mask = reference.dropout_mask(12345678901234567, 0.3, shape, "cpu").double() - 0.7
    noise = 5 * 0.21 / mask.numel() ** 0.5
    assert mask.mean().abs() < 5 * (0.21 / mask.numel()) ** 0.5
    for axis, distance in itertools.product(range(4), [1, 3]):
        assert (mask * mask.roll(distance, axis)).mean().abs() < noise
    # A cell's key is the xor of two others, which must not show in the corners of a rectangle.
    pairs = mask * mask.roll(1, 1)
    assert (pairs * pairs.roll(1, 2)).mean().abs() < noise / 2
    assert (mask * (reference.dropout_mask(12345678901234568, 0.3, shape, "cpu").double() - 0.7)).mean().abs() < noise
    assert mask.mean((0, 1, 2)).abs().max() < 5 * (0.21 / mask[..., 0].numel()) ** 0.5
