import random

import pytest
import torch

from seqtrain.ops import MonotonicAlignment, monotonic_alignment
from seqtrain.ops.monotonic import reference
from tests.ops.comparison import DTYPES, assert_matches
from tests.ops.monotonic.cases import SOURCES, padded, some_lengths, spread_probabilities

PRESERVE_MASS = pytest.mark.parametrize("preserve_mass", [False, True])


def check(p, lengths=None, **options):
    return assert_matches(
        lambda x: monotonic_alignment(x, lengths, **options),
        lambda x: reference.monotonic_alignment(x, lengths, **options),
        [padded(p, lengths)],
        p.shape,
    )


def test_the_reference_follows_the_recurrence():
    p = torch.rand(1, 4, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    previous = [1.0] + [0.0] * 6
    for probabilities, actual in zip(p[0].tolist(), reference.monotonic_alignment(p)[0].tolist(), strict=True):
        q = [previous[0]]
        for j in range(1, 7):
            q.append((1 - probabilities[j - 1]) * q[-1] + previous[j])
        previous = [a * b for a, b in zip(probabilities, q, strict=True)]
        assert actual == pytest.approx(previous, rel=1e-12)


@PRESERVE_MASS
@pytest.mark.parametrize("sources", SOURCES)
def test_mass_travels_the_whole_row(device, sources, preserve_mass):
    torch.manual_seed(0)
    p = spread_probabilities((3, 2, 11, sources), device)
    alpha, _ = check(p, some_lengths(sources, device), preserve_mass=preserve_mass)
    assert alpha[0, :, -1, sources * 3 // 4 :].sum() > 0.01


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sources", [24, 37, 4104])
def test_types(device, dtype, sources):
    torch.manual_seed(0)
    p = spread_probabilities((3, 9, sources), device).to(dtype)
    alpha, _ = check(p, some_lengths(sources, device, torch.int32), preserve_mass=True)
    assert alpha.dtype == dtype


@pytest.mark.parametrize("seed", range(10))
def test_random_problems(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = (draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 40), draw.randint(1, 300))
    lengths = torch.randint(shape[-1] + 1, shape[:1], device=device) if seed % 2 else None
    check(
        torch.sigmoid(2 * torch.randn(shape, device=device) - draw.random() * 3), lengths, preserve_mass=seed % 3 == 0
    )


@PRESERVE_MASS
def test_probabilities_of_exactly_zero_and_one(device, preserve_mass):
    p = torch.tensor([[[0.0, 1, 0], [1, 1, 0]]], device=device)
    assert check(p, preserve_mass=preserve_mass)[0][0, -1].tolist() == [0, 1, 0]
    torch.manual_seed(0)
    check(torch.randint(3, (4, 20, 50), device=device) / 2, preserve_mass=preserve_mass)


def test_no_mass_is_lost_where_a_clamped_product_loses_it(device):
    torch.manual_seed(0)
    alpha, _ = check(torch.sigmoid(2 * torch.randn(8, 64, 64, device=device)))
    assert alpha[:, 32].sum(-1).mean() > 0.99


def test_a_long_alignment_keeps_float32_accuracy_and_its_mass(device):
    torch.manual_seed(0)
    alpha, _ = check(spread_probabilities((1, 512, 4096), device), preserve_mass=True)
    assert (alpha.sum(-1) - 1).abs().max() < 1e-4


def test_the_module_preserves_mass_on_the_last_real_position(device):
    alpha = MonotonicAlignment(preserve_mass=True)(
        torch.zeros(3, 2, 4, device=device), torch.tensor([4, 2, 0]).to(device)
    )
    assert alpha[:, -1].tolist() == [[0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]]


def test_any_strides(device):
    torch.manual_seed(0)
    check(torch.rand(9, 5, 2, 3, device=device).permute(3, 2, 1, 0))
    check(torch.rand(2 * 5 * 8 + 1, device=device)[1:].view(2, 5, 8))
