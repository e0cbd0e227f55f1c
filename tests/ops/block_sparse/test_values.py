"""`block_sparse_linear`'s results and gradients, against the reference."""

import random

import pytest
import torch

from seqtrain.ops import BlockLayout
from seqtrain.ops.block_sparse import reference
from seqtrain.ops.block_sparse.layout import BLOCK_SIZES
from tests.ops.block_sparse.cases import layout_of, problem

STORAGES = ["contiguous", "first", "strided", "first strided", "misaligned", "odd", "first odd"]


def test_the_reference_by_hand():
    layout = BlockLayout(torch.tensor([[False, True], [True, True]]), 8)
    weight, x = torch.zeros(3, 8, 8), torch.arange(16.0)
    weight[:, 0, 1] = torch.tensor([1.0, 10, 100])
    y = reference.block_sparse_linear(x, weight, layout, torch.ones(16), gate=torch.tensor([2.0, 3, -1]))
    assert y.tolist() == [1 + 2 * 9, *[1] * 7, 1 + 30 * 1 - 100 * 9, *[1] * 7]


@pytest.mark.parametrize("tokens", [1, 7, 129, 300])
def test_every_size_and_type(device, size, any_dtype, tokens):
    problem(device, layout_of(size), tokens, any_dtype).check()


@pytest.mark.parametrize(("tokens", "features"), [(1000, (520, 648)), (4500, (264, 136)), (40, (2100, 1100))], ids=str)
def test_larger_problems(device, size, dtype, tokens, features):
    problem(device, layout_of(size, *features), tokens, dtype, bias=False).check()


@pytest.mark.cuda
@pytest.mark.parametrize("storage", ["contiguous", "first"])
@pytest.mark.parametrize("kind", ["random", "uneven", "holes"])
def test_more_tiles_than_a_gpu_runs_at_once(size, dtype, kind, storage):
    problem("cuda", layout_of(size, 2600, 2200, kind), 9000, dtype, gate="fixed", storage=[storage] * 2).check()


def test_a_single_block(device, size, dtype):
    problem(device, layout_of(size, size, size), 70, dtype).check()


@pytest.mark.parametrize("kind", ["dense", "sparse", "uneven", "holes", "empty"])
def test_layouts(device, size, dtype, kind):
    problem(device, layout_of(size, 776, 648, kind), 70, dtype).check()


@pytest.mark.parametrize("gate", ["fixed", "trained"])
@pytest.mark.parametrize("tokens", [3, 140])
def test_gates(device, size, dtype, gate, tokens):
    problem(device, layout_of(size), tokens, dtype, gate=gate, bias=tokens == 3).check()


def test_every_gate_zero(device, size, dtype):
    case = problem(device, layout_of(size), 70, dtype, gate="fixed")
    case.gate.zero_()
    case.check()


@pytest.mark.slow
def test_a_float32_gate_keeps_its_precision(device):
    case = problem(device, layout_of(32), 70, torch.bfloat16, gate="trained")
    case.gate = torch.randn(case.layout.blocks, device=device)
    assert case.check()[-1].dtype == torch.float32


@pytest.mark.parametrize("tokens", [2, 136])
@pytest.mark.parametrize("gate", [None, "fixed"])
def test_nan_in_what_is_skipped_goes_nowhere(device, size, dtype, tokens, gate):
    """Every third row and column is cut off, by the mask or by gates, so that tiles hold both kinds."""
    mask = layout_of(size, 520, 520).mask
    cut = torch.arange(len(mask)) % 3 == 2
    skipped = cut[:, None] | cut
    layout = BlockLayout(mask if gate else mask & ~skipped, size)
    case = problem(device, layout, tokens, dtype, gate=gate, bias=False)
    case.x[:, cut.repeat_interleave(size)] = case.dy[:, cut.repeat_interleave(size)] = torch.nan
    if gate:
        case.gate[skipped[mask]] = 0
        case.weight[case.gate == 0] = torch.nan
    case.check()


def test_a_trained_gate_of_zero_keeps_nan_from_the_weight(device):
    case = problem(device, layout_of(32, 32, 32), 5, gate="trained")
    case.gate.zero_()
    case.x.fill_(torch.nan)
    assert not case.run()[2].any()


def test_nan_in_one_token_stays_there(device, size, dtype):
    case = problem(device, layout_of(size, kind="dense"), 70, dtype)
    case.x[33, 5] = case.dy[33, 5] = torch.nan
    for result in case.run()[:2]:
        assert torch.equal(result.isnan().cpu(), (torch.arange(70) == 33)[:, None].expand_as(result))


@pytest.mark.parametrize("tokens", [8, 328])
@pytest.mark.parametrize(
    "storage",
    [("first", "contiguous"), ("contiguous", "first"), ("first", "first"), ("strided",) * 2, ("first strided",) * 2],
    ids="-".join,
)
def test_strides_that_are_read_in_place(device, size, dtype, storage, tokens):
    problem(device, layout_of(size), tokens, dtype, storage=storage).check()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("tokens", [1, 21, (3, 8), (2, 1, 5)], ids=str)
def test_any_strides_and_leading_dimensions(device, dtype, storage, tokens):
    problem(device, layout_of(16, 48, 80), tokens, dtype, storage=[storage] * 2).check()


def test_views_that_no_matrix_describes(device):
    case = problem(device, layout_of(16, 48, 80), (3, 8), gate="trained")
    case.x = case.x.mT.contiguous().mT
    case.dy = case.dy[0, 0].expand_as(case.dy)
    case.weight = case.weight.mT
    case.bias, case.gate = case.bias[:1].expand_as(case.bias), case.gate.repeat_interleave(2)[::2]
    case.check()


@pytest.mark.parametrize("tokens", [(), 0, (2, 0)], ids=str)
@pytest.mark.parametrize("kind", ["random", "empty"])
@pytest.mark.parametrize("gate", [None, "trained"])
def test_one_vector_or_none(device, tokens, kind, gate):
    problem(device, layout_of(16, 48, 80, kind), tokens, gate=gate).check()


@pytest.mark.parametrize("seed", range(40))
def test_random_problems(device, dtype, seed):
    choose = random.Random(seed)
    features = choose.randint(1, 600), choose.randint(1, 600)
    layout = layout_of(choose.choice(BLOCK_SIZES), *features, choose.choice(["random", "uneven", "holes"]))
    tokens = choose.choice([choose.randint(1, 12), choose.randint(1, 100), 8 * choose.randint(1, 70)])
    gate, storage = choose.choice([None, "fixed", "trained"]), choose.choices(STORAGES, k=2)
    problem(device, layout, tokens, dtype, bias=seed % 2, gate=gate, storage=storage).check()


@pytest.mark.parametrize("tokens", [5, 1100])
def test_results_repeat_bit_for_bit(device, size, dtype, tokens):
    case = problem(device, layout_of(size, kind="uneven"), tokens, dtype, gate="fixed")
    assert all(map(torch.equal, case.run(), case.run()))


@pytest.mark.parametrize("tokens", [5, 100, 700])
def test_results_do_not_depend_on_the_number_of_threads(dtype, tokens):
    case = problem("cpu", layout_of(32, 1024, 768), tokens, dtype, bias=False)
    results, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(case.run())
    finally:
        torch.set_num_threads(usual)
    assert all(map(torch.equal, *results))


@pytest.mark.cuda
def test_tf32_where_it_is_allowed(size, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    problem("cuda", layout_of(size), 300, gate="fixed").check(2e-3)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("storage", ["contiguous", "first"])
def test_more_than_two_billion_elements(storage):
    layout, tokens = BlockLayout.banded(4096, 4096, 64, 1), 2**19 + 2**14
    case = problem("cuda", layout, 64, torch.bfloat16, bias=False)
    y, dx, d_weight = case.check()
    shape, order = ((4096, tokens), (1, 0)) if storage == "first" else ((tokens, 4096), (0, 1))
    x, dy = (case.x.new_zeros(shape).permute(order) for _ in range(2))
    x[-64:], dy[-64:] = case.x, case.dy
    case.x, case.dy = x, dy
    for large, small in zip(case.run(), (y, dx, d_weight), strict=True):
        torch.testing.assert_close(large[-len(small) :], small, atol=0.02, rtol=0.02)
