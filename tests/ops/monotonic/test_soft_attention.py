import random

import pytest
import torch

from seqtrain.ops import monotonic_soft_attention
from seqtrain.ops.monotonic import reference
from tests.ops.comparison import DTYPES, assert_matches, relative_error
from tests.ops.monotonic.cases import SOURCES, padded, some_lengths

WINDOWS = pytest.mark.parametrize("chunk_size", [None, 4, 11])


def check(energy, lengths=None, **options):
    alpha = torch.rand_like(energy)
    return assert_matches(
        lambda *x: monotonic_soft_attention(*x, lengths, **options),
        lambda *x: reference.monotonic_soft_attention(*x, lengths, **options),
        [padded(alpha, lengths), padded(energy, lengths)],
        energy.shape,
    )


@WINDOWS
@pytest.mark.parametrize("sources", [pytest.param(s, marks=[pytest.mark.slow] * (s > 1000)) for s in SOURCES])
def test_sources(device, sources, chunk_size):
    torch.manual_seed(0)
    shape = (3, 2, 3, sources) if sources < 1000 else (2, 1, sources)
    check(3 * torch.randn(shape, device=device), some_lengths(sources, device)[: shape[0]], chunk_size=chunk_size)


@pytest.mark.parametrize("chunk_size", [2, 3, 5, 8, 9, 33, 600, 1100, 1199, 1200, 10**12])
def test_chunk_sizes(device, chunk_size):
    torch.manual_seed(0)
    check(3 * torch.randn(3, 1, 1200, device=device), some_lengths(1200, device), chunk_size=chunk_size)


def test_a_chunk_of_one_is_hard_attention(device):
    alpha, energy = torch.rand(2, 2, 3, 9, device=device)
    assert relative_error(monotonic_soft_attention(alpha, energy, chunk_size=1), alpha) < 1e-6


@WINDOWS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sources", [24, 37, 320])
def test_types(device, dtype, sources, chunk_size):
    torch.manual_seed(0)
    energy = torch.randn(3, 5, sources, device=device).to(dtype)
    beta, *_ = check(energy, some_lengths(sources, device, torch.int32), chunk_size=chunk_size)
    assert beta.dtype == dtype


@WINDOWS
@pytest.mark.parametrize("trend", ["random", "rising", "falling"])
def test_energies_that_span_200(device, trend, chunk_size):
    torch.manual_seed(0)
    energy = 200 * torch.rand(2, 6, 300, device=device) - 100
    check(energy if trend == "random" else energy.sort(descending=trend == "falling").values, chunk_size=chunk_size)


@WINDOWS
def test_masked_energies(device, chunk_size):
    torch.manual_seed(0)
    energy = torch.randn(2, 6, 50, device=device)
    energy[torch.rand_like(energy) < 0.5] = -torch.inf
    energy[0, :, :20] = -torch.inf
    beta, *_ = check(energy, chunk_size=chunk_size)
    assert not beta[energy == -torch.inf].any()


@pytest.mark.parametrize("seed", range(10))
def test_random_problems_keep_each_rows_mass(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = (draw.randint(1, 4), draw.randint(1, 3), draw.randint(1, 9), draw.randint(2, 150))
    energy, chunk_size = 5 * torch.randn(shape, device=device), draw.choice([None, draw.randint(2, 20)])
    check(energy, torch.randint(shape[-1] + 1, shape[:1], device=device), chunk_size=chunk_size)
    alpha = torch.rand_like(energy)
    assert relative_error(monotonic_soft_attention(alpha, energy, chunk_size=chunk_size).sum(-1), alpha.sum(-1)) < 1e-5


@WINDOWS
def test_any_strides(device, chunk_size):
    torch.manual_seed(0)
    check(torch.randn(9, 5, 2, 3, device=device).permute(3, 2, 1, 0), chunk_size=chunk_size)
