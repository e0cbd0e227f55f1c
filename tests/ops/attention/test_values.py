"""Outputs and gradients against the reference. Tests loop over their cases, since each item costs a GPU time."""

import itertools
import random

import pytest
import torch

from seqtrain.ops import AttentionPattern
from tests.ops.attention.cases import (
    EVERY_DTYPE,
    TWO_DTYPES,
    fixed,
    one_of_each_kind,
    problem,
    random_blocks,
    strided,
    window,
)
from tests.ops.block_sparse.cases import stored_as

RULES = {
    "fixed": [fixed(*sizes) for sizes in [(128, 32), (128, 8), (100, 7), (64, 0), (64, 64), (1, 0), (1, 1), (900, 5)]],
    "strided": [strided(stride) for stride in (128, 64, 50, 3, 2, 1, 332, 900)],
    "window": [window(size) for size in (128, 65, 64, 17, 2, 1, 900)],
}


@EVERY_DTYPE
@pytest.mark.parametrize("depth", [32, 64, 128])
def test_every_type_and_head_size(device, dtype, depth):
    for pattern in one_of_each_kind(200, 200):
        problem(device, pattern, 200, dtype=dtype, depth=depth).check()


@TWO_DTYPES
@pytest.mark.parametrize("kind", RULES)
def test_sizes_of_pattern(device, dtype, kind):
    for pattern in RULES[kind]:
        problem(device, pattern, 333, dtype=dtype, batch=1).check()


@TWO_DTYPES
def test_lengths_around_a_tile(device, dtype):
    for length in (1, 2, 15, 17, 63, 64, 65, 128, 129):
        for pattern in one_of_each_kind(length, length):
            problem(device, pattern, length, dtype=dtype).check()


@TWO_DTYPES
def test_fewer_and_more_queries_than_keys(device, dtype):
    for queries, keys in [(1, 300), (3, 257), (7, 192), (20, 131), (70, 200), (200, 70), (130, 1)]:
        for pattern in one_of_each_kind(queries, keys):
            problem(device, pattern, queries, keys, dtype).check()


def test_nothing_at_all(device):
    for pattern, (batch, queries, keys) in itertools.product(
        [fixed(8, 2), strided(8), window(8)], [(0, 20, 20), (2, 0, 0), (2, 0, 20), (2, 20, 0)]
    ):
        results = problem(device, pattern, queries, keys, batch=batch).check()
        assert not any(result.any() for result in results)


@TWO_DTYPES
@pytest.mark.parametrize("size", [16, 32, 48, 64, 128])
def test_masks_of_blocks(device, dtype, size):
    for (queries, keys), heads, causal in itertools.product([(300, 300), (140, 290), (290, 140)], [(), (2,)], [0, 1]):
        pattern = random_blocks(size, queries, keys, heads=heads, causal=causal)
        problem(device, pattern, queries, keys, dtype, batch=1, heads=(2, 1)).check()


@TWO_DTYPES
def test_empty_rows_and_columns_give_exact_zeros(device, dtype):
    for size, causal in itertools.product([16, 64], [False, True]):
        mask = torch.ones(320 // size, 320 // size, dtype=torch.bool)
        mask[0] = mask[128 // size : 256 // size] = mask[:, 1] = mask[:, 192 // size : 256 // size] = False
        output, dq, dk, dv = problem(device, AttentionPattern.from_blocks(mask, size, causal), 320, dtype=dtype).check()
        assert not any(rows.any() for rows in (output[:, :, 128:256], dq[:, :, 128:256]))
        assert not any(rows.any() for rows in (dk[:, :, 192:256], dv[:, :, 192:256]))
    results = problem(device, random_blocks(32, 100, 100, density=0), 100, dtype=dtype).check()
    assert not any(result.any() for result in results)


@TWO_DTYPES
def test_a_square_causal_mask_serves_any_stretch_of_positions(device, dtype):
    for size in (16, 64):
        pattern = random_blocks(size, 320, 320, heads=(2,), causal=True, density=0.7)
        for queries, keys in [(320, 320), (100, 100), (1, 320), (1, 65), (5, 130), (90, 301)]:
            problem(device, pattern, queries, keys, dtype, batch=1).check()


@TWO_DTYPES
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_nan_in_the_padding_goes_nowhere(device, dtype, index_type):
    lengths = torch.tensor([150, 0, 1, 64, 101], dtype=index_type)
    for queries in (150, 2):
        for pattern in [*one_of_each_kind(queries, 150), random_blocks(16, queries, 150)]:
            problem(device, pattern, queries, 150, dtype, batch=5, heads=(2, 1), lengths=lengths).check()


@TWO_DTYPES
def test_padded_head_sizes(device, dtype):
    for depth in (1, 8, 33, 80, 127):
        problem(device, fixed(32, 4), 90, dtype=dtype, depth=depth).check()


@TWO_DTYPES
def test_fewer_key_heads(device, dtype):
    for heads, queries in itertools.product([(4, 1), (6, 2)], [130, 1]):
        for pattern in [*one_of_each_kind(queries, 130), random_blocks(16, queries, 130, heads=heads[:1])]:
            problem(device, pattern, queries, 130, dtype, heads=heads).check()


@EVERY_DTYPE
def test_scores_that_rise_or_fall_along_the_keys(device, dtype):
    """A GPU rescales its sums only when a score passes their level by 8 bits, which is a slope of 0.087 a key."""
    for pattern, slope in itertools.product([window(320), fixed(64, 16), strided(4)], [0.03, 0.08, 0.3, -0.3]):
        case = problem(device, pattern, 320, dtype=dtype, batch=1, depth=64)
        case.q[..., 0], case.k[..., 0] = slope * 160 * 8, torch.linspace(-1, 1, 320)
        case.check()


@EVERY_DTYPE
def test_scores_far_from_zero(device, dtype):
    for pattern, shift in itertools.product(one_of_each_kind(150, 150), [-200, 200]):
        case = problem(device, pattern, 150, dtype=dtype, batch=1, depth=64)
        case.q[..., 0], case.k[..., 0] = shift * 8, 1
        case.check()


@TWO_DTYPES
def test_scales(device, dtype):
    for pattern, scale in itertools.product([fixed(32, 8), strided(16)], [0, -0.3, 0.01, 0.4]):
        problem(device, pattern, 100, dtype=dtype, scale=scale).check()


def test_a_scale_too_small_for_float32_averages_the_values(device):
    case = problem(device, strided(16), 100, scale=0)
    expected = case.check()
    case.options["scale"] = 1e-60
    assert all(map(torch.equal, case.run(), expected))


def positions_first(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


STORAGES = {
    "positions first": positions_first,
    "batch inside": lambda tensor: tensor.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "strided": lambda tensor: stored_as(tensor, "strided"),
    "misaligned": lambda tensor: stored_as(tensor, "misaligned"),
    "odd": lambda tensor: stored_as(tensor, "odd"),
    "expanded batch": lambda tensor: tensor[:1].expand_as(tensor),
    "expanded heads": lambda tensor: tensor[:, :1].expand_as(tensor),
}


@TWO_DTYPES
def test_strides(device, dtype):
    for pattern, store in itertools.product([fixed(32, 8), strided(16)], STORAGES.values()):
        case = problem(device, pattern, 70, dtype=dtype)
        case.q, case.k, case.v, case.upstream = map(store, (*case.leaves, case.upstream))
        case.check()


@TWO_DTYPES
def test_slices_of_one_projection_and_the_gradient_of_a_sum(device, dtype):
    for pattern in one_of_each_kind(100, 100):
        case = problem(device, pattern, 100, dtype=dtype)
        case.q, case.k, case.v = torch.randn(2, 100, 3, 2, 32, device=device, dtype=dtype).permute(2, 0, 3, 1, 4)
        output, *_ = case.check()
        assert output.transpose(1, 2).is_contiguous()
        for upstream in (case.upstream[:, :, :1], case.upstream[0, 0, 0, 0]):
            case.upstream = upstream.expand_as(case.q)
            case.check()


@pytest.mark.cuda
def test_tf32_only_where_allowed(monkeypatch):
    for depth in (32, 64, 128):
        for pattern in one_of_each_kind(200, 200):
            case = problem("cuda", pattern, 200, depth=depth)
            monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "ieee")
            exact = case.check()
            monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
            assert not torch.equal(case.check(2e-3)[0], exact[0])


def random_pattern(choose, queries, keys, heads):
    size = choose([1, 2, 3, 16, 17, 64, 100, 128, 500])
    kind = choose(["fixed", "strided", "window", "blocks", "positions"])
    if kind == "fixed":
        return fixed(size, choose(range(size + 1)))
    if kind in ("strided", "window"):
        return getattr(AttentionPattern, kind)(size)
    options = {"heads": choose([(), (heads,)]), "density": choose([0.1, 0.5, 0.9])}
    size = choose([16, 32, 48, 64, 128])
    if kind == "positions" and queries <= keys:
        return random_blocks(size, keys + 70, keys + 70, causal=True, **options)
    return random_blocks(size, queries, keys, causal=choose([False, True]), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("seed", range(2))
def test_random_problems(device, dtype, seed):
    choose = random.Random(f"{dtype} {seed}").choice
    for _ in range(40):
        keys, heads = choose([5, 63, 64, 65, 130, 200, 333]), choose([(1, 1), (2, 1), (2, 2), (3, 1)])
        queries = choose([keys, keys, 1, 2, 7, 70, 250])
        pattern, lengths = random_pattern(choose, queries, keys, heads[0]), choose([None, torch.randint(keys, (2,))])
        problem(
            device, pattern, queries, keys, dtype, heads=heads, depth=choose([32, 64, 128]), lengths=lengths
        ).check()


@pytest.mark.cuda
@pytest.mark.parametrize("depth", [32, 64, 128])
def test_evenly_spaced_keys_which_hopper_copies_as_boxes(depth):
    for pattern in [fixed(3, 1), fixed(20, 8), fixed(50, 32), fixed(70, 64), fixed(64, 0), fixed(16, 16), window(200)]:
        for queries, lengths in [(333, None), (130, [333, 201])]:
            problem("cuda", pattern, queries, 333, torch.bfloat16, heads=(4, 2), depth=depth, lengths=lengths).check()
    shared = problem("cuda", fixed(50, 32), 333, dtype=torch.float16, depth=depth)
    shared.k, shared.v, shared.q = (x[:1, :1].expand_as(x) for x in (shared.k, shared.v, shared.q))
    shared.check()
