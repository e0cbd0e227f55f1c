"""`block_sparse_weight_grad`, against the reference."""

import itertools

import pytest
import torch

from seqtrain.ops import block_sparse_weight_grad
from tests.ops.block_sparse.cases import check_weight_grad, layout_of, random_gate, random_pair, stored_as

TOKENS = [70, 1, 129, 64, (2, 5), 300, 7, 8, 33, 200, 16]


@pytest.mark.parametrize("count", range(1, 12))
def test_any_number_of_pairs(device, dtype, count):
    layout = layout_of(32)
    check_weight_grad([random_pair(device, layout, tokens, dtype) for tokens in TOKENS[:count]], layout)


@pytest.mark.parametrize("count", [1, 3, 11])
@pytest.mark.parametrize("out_dtype", ["none", "same", "wide"])
def test_gate_scale_and_out(device, size, any_dtype, count, out_dtype):
    layout = layout_of(size, 136, 264)
    pairs = [random_pair(device, layout, tokens, any_dtype) for tokens in TOKENS[:count]]
    kind = torch.promote_types(any_dtype, torch.float32) if out_dtype == "wide" else any_dtype
    out = None if out_dtype == "none" else 5 * torch.randn(layout.weight_shape, device=device, dtype=kind)
    check_weight_grad(pairs, layout, gate=random_gate(layout, device), scale=-0.3, out=out)


@pytest.mark.parametrize("wide", [False, True])
def test_adding_a_long_sum_to_few_blocks(device, size, dtype, wide):
    layout = layout_of(size, 136, 136)
    out = 50 * torch.randn(layout.weight_shape, device=device, dtype=torch.float32 if wide else dtype)
    check_weight_grad([random_pair(device, layout, tokens, dtype) for tokens in (3000, 5, 1111)], layout, out=out)


def test_pairs_of_every_orientation(device, size, dtype):
    layout = layout_of(size)
    storages = itertools.product(["contiguous", "first", "first strided", "strided"], repeat=2)
    pairs = [random_pair(device, layout, 8 + 8 * index, dtype, storage) for index, storage in enumerate(storages)]
    check_weight_grad(pairs, layout)


@pytest.mark.slow
def test_many_pairs_are_rounded_once(device):
    """In bfloat16, 512 + 1 is 512."""
    layout = layout_of(16, 16, 16)
    ones = [torch.ones(tokens, 16, device=device, dtype=torch.bfloat16) for tokens in [512, *[1] * 7]]
    small = [ones[1] / 8] * 64
    result = block_sparse_weight_grad([*ones, ones[1], *small], [*ones, ones[1], *[ones[1]] * 64], layout)
    assert (result == 512 + 8 + 8).all()


@pytest.mark.parametrize("storage", ["first", "misaligned"])
def test_an_out_with_any_strides(device, dtype, storage):
    layout = layout_of(16, 48, 80)
    out = stored_as(torch.randn(layout.weight_shape, device=device, dtype=dtype), storage)
    check_weight_grad([random_pair(device, layout, 9, dtype)], layout, out=out)


@pytest.mark.parametrize("kind", ["random", "empty"])
@pytest.mark.parametrize("counts", [[0], [0, 5, 0]], ids=str)
def test_empty_pairs_and_layouts(device, kind, counts):
    layout = layout_of(16, 48, 80, kind)
    pairs = [random_pair(device, layout, tokens, torch.float32) for tokens in counts]
    check_weight_grad(pairs, layout)
    check_weight_grad(pairs, layout, out=torch.randn(layout.weight_shape, device=device))


def test_a_bare_tensor_is_one_pair(device):
    layout = layout_of(16, 48, 80)
    x, dy = random_pair(device, layout, (3, 4), torch.float32)
    result = block_sparse_weight_grad(x.requires_grad_(), dy, layout)
    assert torch.equal(result, check_weight_grad([(x, dy)], layout))
    assert not result.requires_grad


def test_autograd_notices_a_change_to_out():
    layout = layout_of(16, 48, 80)
    weight = torch.randn(layout.weight_shape, requires_grad=True)
    loss = weight.square().sum()
    with torch.no_grad():
        block_sparse_weight_grad(*random_pair("cpu", layout, 3, torch.float32), layout, scale=-0.1, out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
