import itertools

import pytest
import torch

from seqtrain.ops import rnnt_align, rnnt_joint_align, rnnt_lattice, rnnt_loss
from seqtrain.ops.rnnt import reference
from tests.ops.comparison import assert_close
from tests.ops.rnnt.cases import SHAPES, TDT, joint_case, logit_case

KINDS = pytest.mark.parametrize("options", [{}, TDT, {"durations": [2, 1]}], ids=["rnnt", "tdt", "tdt without zero"])


def items_of(case, options):
    """Each item's index, real cells and reference arcs."""
    logits, targets, frames, labels = case
    for index in itertools.product(*map(range, labels.shape)):
        cells = (*index, slice(frames[index[0]]), slice(labels[index] + 1))
        yield index, cells, reference.item_arcs(logits[cells].double(), targets[index][: labels[index]], **options)


def possible(scores):
    return scores.masked_fill(scores < reference.IMPOSSIBLE / 2, -torch.inf)


@KINDS
@pytest.mark.parametrize("shape", SHAPES)
def test_lattice(device, shape, options):
    frames, labels, layout = SHAPES[shape]
    case = logit_case(device, frames, labels, 9, durations=options.get("durations"), **layout)
    alphas, betas = rnnt_lattice(*case, **options)
    expected_alphas, expected_betas = (torch.full_like(alphas, -torch.inf, dtype=torch.float64) for _ in range(2))
    for _, cells, arcs in items_of(case, options):
        expected_alphas[cells] = possible(reference.alphas(arcs))
        # A cell's beta is the likelihood of the lattice that starts there.
        for t, u in itertools.product(*map(range, arcs[0].log_probs.shape)):
            rest = [arc._replace(log_probs=arc.log_probs[t:, u:].cpu()) for arc in arcs]
            expected_betas[cells][t, u] = reference.log_likelihood(rest)
    assert_close(alphas, expected_alphas, 1e-5)
    assert_close(betas, expected_betas, 1e-5)
    assert torch.equal(-betas[..., 0, 0], rnnt_loss(*case, reduction="none", **options))


@KINDS
@pytest.mark.parametrize("shape", SHAPES)
def test_alignment_is_the_best_path(device, shape, options):
    frames, labels, layout = SHAPES[shape]
    case = logit_case(device, frames, labels, 9, durations=options.get("durations"), **layout)
    expected = torch.full_like(case[1], -1, dtype=torch.int64)
    for index, _, arcs in items_of(case, options):
        # The best path's score has gradient 1 on its arcs and 0 elsewhere.
        arcs = [arc._replace(log_probs=arc.log_probs.requires_grad_()) for arc in arcs]
        best = reference.log_likelihood(arcs, torch.amax)
        for used in torch.autograd.grad(best, [arc.log_probs for arc in arcs if arc.labels], allow_unused=True):
            for t, u in [] if used is None else used.nonzero().tolist():
                expected[index][u] = t
    assert torch.equal(rnnt_align(*case, **options), expected)


@KINDS
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_joint_alignment_needs_no_logits(device, activation, options):
    case = joint_case(device, [30, 17], [[6, 9], [0, 4]], 20, 21, durations=options.get("durations"))
    case[2].requires_grad_()
    logits = reference.joint_logits(*case[:4], activation=activation)
    frames = rnnt_joint_align(*case, activation=activation, **options)
    assert torch.equal(frames, rnnt_align(logits, *case[4:], **options))
    assert (frames[0, 1] >= 0).all()
