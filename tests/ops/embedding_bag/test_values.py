"""Results and gradients, against the reference and against torch."""

import random

import pytest
import torch
from torch.nn import functional

from seqtrain.ops import embedding_bag
from seqtrain.ops.embedding_bag import reference
from tests.ops.comparison import BOUNDS, DTYPES, assert_close, assert_matches, result_and_gradients
from tests.ops.embedding_bag.cases import POOLINGS, problem

EVERY_POOLING = pytest.mark.parametrize("pooling", POOLINGS, ids=lambda p: f"{p[0]}{'-weighted' * p[1]}")
SIZES = [3, 0, 0, 17, 1, 64, 0, 150, 2, 0]


def test_the_reference_by_hand():
    table = torch.tensor([[1.0, 8], [2, 4], [50, 50]])
    input, offsets, weights = torch.tensor([0, 2, 1, 1]), torch.tensor([0, 3, 3]), torch.tensor([2.0, 9, 3, -1])

    def pool(**options):
        return reference.embedding_bag(input, table, offsets, padding_idx=2, **options).tolist()

    assert pool(mode="sum") == [[3, 12], [0, 0], [2, 4]]
    assert pool(mode="max") == [[2, 8], [0, 0], [2, 4]]
    assert pool(mode="mean", per_sample_weights=weights) == [[4, 14], [0, 0], [-2, -4]]


@pytest.mark.parametrize("pooling", [p for p in POOLINGS if p != ("mean", True)], ids=str)
@pytest.mark.parametrize("sizes", [SIZES, (9, 5)], ids=["offsets", "2-D"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": -20}, {"include_last_offset": True}], ids=str)
def test_agrees_with_torch(device, pooling, sizes, options):
    case = problem(device, sizes, 20, 12, pooling, skew=2, **options)
    leaves = [None if x is None else x.nan_to_num() for x in case.leaves]
    assert_matches(case.bind(embedding_bag), case.bind(functional.embedding_bag), leaves, case.result_shape)


@EVERY_POOLING
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [1, 8, 50, 64, 300, 520])
def test_every_width_and_type(device, pooling, dtype, dim):
    problem(device, SIZES, 90, dim, pooling, dtype, skew=4, spare=40, padding_idx=1).check()


@EVERY_POOLING
@pytest.mark.parametrize("dim", [3, 36])
@pytest.mark.parametrize("skew", [1, 8, 1e9], ids=["uniform", "skewed", "all-equal"])
def test_long_bags_and_busy_rows(device, pooling, dim, skew):
    problem(device, [2, 9000, 0, 33, 31, 700, 5], 3000, dim, pooling, skew=skew).check()


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_random_problems(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    pooling, rows = draw.choice(POOLINGS), draw.choice([1, 2, 16, 255, 256, 5000])
    options = {
        "padding_idx": draw.choice([None, 0, draw.randrange(-rows, rows)]),
        "scale_grad_by_freq": pooling[0] != "max" and draw.random() < 0.3,
        "skew": draw.choice([1, 3, 20]),
    }
    if draw.random() < 0.3:
        sizes = (draw.randint(1, 40), draw.choice([1, 6, 16, 32, 65, 130]))
    else:
        sizes = [draw.choice([0, 1, 2, 15, 16, 17, 32, 64, draw.randrange(300)]) for _ in range(draw.randint(1, 30))]
        options |= draw.choice([{}, {"include_last_offset": True}, {"spare": draw.randint(1, 200)}])
    dim = draw.choice([4, 16, 24, 128, 136, draw.randint(1, 280)])
    case = problem(device, sizes, rows, dim, pooling, draw.choice(DTYPES), **options)
    case.input = case.input.to(draw.choice([torch.int32, torch.int64]))
    if case.offsets is not None:
        case.offsets = case.offsets.to(draw.choice([torch.int32, torch.int64]))
    case.check()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("sizes", "rows"), [((50_000, 6), 100_000), ((170_000, 2), 60_000), ((16_384, 32), 2**20)])
def test_sizes_that_are_sliced_for_the_cache(sizes, rows, dtype):
    problem("cuda", sizes, rows, 264, dtype=dtype, skew=3).check()


@pytest.mark.cuda
@pytest.mark.slow
def test_a_table_of_more_than_two_to_the_31_elements():
    case = problem("cuda", (64, 4), 100, 1024, dtype=torch.bfloat16)
    upstream = torch.randn(case.result_shape)
    expected = result_and_gradients(case.bind(embedding_bag), case.leaves, upstream)
    case.input += 2**21
    table = functional.pad(case.table, (0, 0, 2**21, 0))
    result, d_table, d_weights = result_and_gradients(case.bind(embedding_bag), [table, case.weights], upstream)
    assert not d_table[: 2**21].any()
    assert all(map(torch.equal, (result, d_table[2**21 :], d_weights), expected))


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [7, 272])
def test_a_frozen_table_still_gives_the_weights_a_gradient(device, mode, dtype, dim):
    case = problem(device, SIZES, 30, dim, (mode, True), dtype, skew=3, spare=5, padding_idx=0)
    assert_matches(
        lambda weights: case.bind(embedding_bag)(case.table, weights),
        lambda weights: case.bind(reference.embedding_bag)(case.table.double(), weights),
        [case.weights],
        case.result_shape,
    )


@pytest.mark.parametrize("pooling", POOLINGS[:4], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"spare": 70, "padding_idx": 0, "scale_grad_by_freq": True}, {"skew": 1e9, "padding_idx": 0}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sparse_gradient_holds_each_row_used_once(device, pooling, options, dtype):
    case = problem(device, SIZES, 400, 20, pooling, dtype, **{"skew": 9} | options)
    upstream = torch.randn(case.result_shape)
    dense = result_and_gradients(case.bind(embedding_bag), case.leaves, upstream)
    result, d_table, *d_weights = result_and_gradients(case.bind(embedding_bag, sparse=True), case.leaves, upstream)
    assert d_table.is_coalesced()
    used = set(case.input[: sum(SIZES)].tolist()) - {options.get("padding_idx")}
    assert d_table.indices().tolist() == [sorted(used)]
    for ours, expected in zip((result, d_table.to_dense(), *d_weights), dense, strict=True):
        assert_close(ours, expected, BOUNDS[dtype])


def test_a_sparse_gradient_does_not_visit_the_table(device):
    table = torch.ones((), device=device).expand(2_000_000_000, 4)
    input = torch.tensor([[1_999_999_999, 5, 5]], device=device)
    gradient = torch.ones(1, 4, device=device)
    options = (True, len(table), 0, False, -1, False, True)
    (d_table,) = torch.ops.seqtrain.embedding_bag_backward(gradient, input, None, None, None, None, *options)
    assert d_table.indices().tolist() == [[5, 1_999_999_999]]
    assert d_table.values().tolist() == [[2] * 4, [1] * 4]


def test_frequency_scaling_agrees_with_torchs_embedding(device):
    case = problem(device, (30, 7), 20, 5, ("sum", False), skew=3, scale_grad_by_freq=True)
    assert_matches(
        case.bind(embedding_bag),
        lambda table: functional.embedding(case.input, table, scale_grad_by_freq=True).sum(1),
        [case.table],
        case.result_shape,
    )


@pytest.mark.parametrize("size", [5, 700])
def test_a_maximum_with_ties_infinities_and_nan_in_it(device, size):
    table = torch.tensor(
        [[1, -torch.inf, 0, -3], [1, -torch.inf, torch.nan, -2], [0, -torch.inf, 5, -2]], device=device
    )
    input = torch.tensor([[2] * size + [1] * size + [0] * size], device=device)
    upstream = torch.tensor([[1.0, 2, 3, 4]])
    result, d_table = result_and_gradients(lambda x: embedding_bag(input, x, mode="max"), [table], upstream)
    assert result.nan_to_num(9, neginf=-9).tolist() == [[1, -9, 9, -2]]
    assert d_table.tolist() == [[0, 0, 0, 0], [1, 0, 3, 0], [0, 2, 0, 4]]


def test_a_long_sum_of_like_terms_stays_accurate(device):
    input = torch.zeros(1, 300_000, dtype=torch.int32, device=device)
    result = embedding_bag(input, torch.full((1, 1), 0.1, device=device), mode="sum")
    assert float(result) == pytest.approx(30_000, rel=BOUNDS[torch.float32])


@EVERY_POOLING
@pytest.mark.parametrize(
    ("sizes", "rows", "dim", "spare"),
    [
        ((0, 3), 4, 2, 0),
        ((3, 0), 4, 2, 0),
        ([], 4, 2, 0),
        ([], 4, 2, 3),
        ([0, 0], 0, 2, 0),
        ([0], 0, 2, 3),
        ([2], 4, 0, 0),
    ],
)
def test_empty_inputs(device, pooling, sizes, rows, dim, spare):
    case = problem(device, sizes, rows, dim, pooling, spare=spare)
    shapes = [case.result_shape, *(x.shape for x in case.leaves if x is not None)]
    for sparse in {False, pooling[0] != "max"}:
        results = result_and_gradients(case.bind(embedding_bag, sparse=sparse), case.leaves, torch.ones(shapes[0]))
        assert [x.shape for x in results] == shapes
        assert not any(x.to_dense().any() for x in results)


def test_any_strides(device):
    case = problem(device, (6, 5), 11, 8)
    expected = case.check()
    case.input, case.table, case.weights = (x.T.contiguous().T for x in (case.input, case.table, case.weights))
    assert all(map(torch.equal, case.check(), expected))
    case.table = torch.cat([case.table.new_zeros(1), case.table.flatten()])[1:].view(11, 8)  # off the 16-byte grid
    assert all(map(torch.equal, case.check(), expected))


@EVERY_POOLING
def test_repeats_bit_for_bit_on_any_number_of_threads(device, pooling):
    case = problem(device, [20_000, *[7] * 3000], 5000, 8, pooling, skew=6)
    upstream, threads = torch.randn(case.result_shape), torch.get_num_threads()
    runs = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(result_and_gradients(case.bind(embedding_bag), case.leaves, upstream))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *runs))
