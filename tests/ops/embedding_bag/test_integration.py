"""The op under PyTorch's own machinery, and its errors."""

import subprocess
import sys

import pytest
import torch

from seqtrain.ops import embedding_bag
from tests.ops.comparison import result_and_gradients
from tests.ops.embedding_bag.cases import POOLINGS, problem

DISTINCT_POOLINGS = pytest.mark.parametrize("pooling", [("sum", False), ("mean", True), ("max", False)], ids=str)


def small_problem(device, pooling, dtype=torch.float32, sizes=None):
    torch.manual_seed(0)
    case = problem(device, sizes or [3, 0, 4], 6, 5, pooling, dtype, include_last_offset=True)
    case.options["padding_idx"] = 2
    return case


@pytest.mark.parametrize("pooling", POOLINGS, ids=str)
def test_gradcheck(device, pooling):
    case = small_problem(device, pooling, torch.float64)
    assert torch.autograd.gradcheck(
        case.bind(embedding_bag), [x.requires_grad_() for x in case.leaves if x is not None]
    )


@pytest.mark.parametrize(("mode", "trained"), [(0, "table"), (1, "table weights"), (0, "weights"), (2, "table")])
def test_opcheck(device, mode, trained):
    case = small_problem(device, ("sum", mode != 2))
    for name in trained.split():
        getattr(case, name).requires_grad_()
    arguments = case.input, case.table, case.offsets, case.weights, mode, True, 2, False, False
    torch.library.opcheck(torch.ops.seqtrain.embedding_bag, arguments)


@DISTINCT_POOLINGS
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_without_a_graph_break(device, pooling, backend):
    torch.compiler.reset()
    compiled = torch.compile(embedding_bag, fullgraph=True, backend=backend)
    for sizes in ([3, 0, 4], [1, 2, 8, 0, 5], (4, 3)):
        case = small_problem(device, pooling, sizes=sizes)
        upstream = torch.randn(case.result_shape)
        results = [result_and_gradients(case.bind(op), case.leaves, upstream) for op in (compiled, embedding_bag)]
        assert all(map(torch.equal, *results))


def test_a_sparse_gradient_steps_out_of_a_compiled_graph(device):
    torch.compiler.reset()
    case = small_problem(device, ("sum", True))
    compiled = torch.compile(embedding_bag, backend="aot_eager")
    upstream = torch.randn(case.result_shape)
    results = [
        result_and_gradients(case.bind(op, sparse=True), case.leaves, upstream) for op in (compiled, embedding_bag)
    ]
    assert results[0][1].is_sparse
    assert all(torch.equal(a.to_dense(), b.to_dense()) for a, b in zip(*results, strict=True))


def test_autocast_keeps_the_tables_type(device):
    case = small_problem(device, ("sum", True))
    weights = case.weights.bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        results = result_and_gradients(case.bind(embedding_bag), [case.table, weights], torch.ones(case.result_shape))
    assert [x.dtype for x in results] == [torch.float32, torch.float32, torch.bfloat16]
    assert torch.equal(results[0], case.bind(embedding_bag)(case.table, weights.float()))


def test_only_the_gradient_asked_for(device):
    case = small_problem(device, ("sum", True))
    upstream = torch.randn(case.result_shape, device=device)
    _, *expected = result_and_gradients(case.bind(embedding_bag), case.leaves, upstream)
    result = case.bind(embedding_bag)(*(x.requires_grad_() for x in case.leaves))
    for leaf, gradient in zip(case.leaves, expected, strict=True):
        torch.testing.assert_close(torch.autograd.grad(result, leaf, upstream, retain_graph=True)[0], gradient)


@pytest.mark.cuda
@DISTINCT_POOLINGS
def test_a_cuda_graph_replays_bit_for_bit_with_new_indices(pooling):
    case = small_problem("cuda", pooling, sizes=[9000, 0, 40, 3])
    upstream = torch.randn(case.result_shape, device="cuda")

    def step():
        return result_and_gradients(case.bind(embedding_bag), case.leaves, upstream)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for offset in (5, 7000):
        case.input.random_(5)
        case.offsets[1] = offset
        graph.replay()
        assert all(map(torch.equal, captured, step()))


ARGUMENTS = {"input": torch.tensor([0, 1, 2]), "weight": torch.zeros(4, 2), "offsets": torch.tensor([0, 2])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.zeros(4)}, r"weight must be \(rows, dim\), got shape \(4,\)"),
        ({"weight": torch.zeros(4, 2, dtype=torch.int64)}, "weight must be float32"),
        ({"weight": torch.zeros(()).expand(2**31, 2)}, "at most 2000000000 indices, bags and rows"),
        ({"weight": torch.zeros(()).expand(4, 2**28)}, "weight may have at most 200000000 columns"),
        ({"input": torch.zeros(3)}, "input must be an int32 or int64 tensor, got torch.float32"),
        ({"input": [0, 1, 2]}, "input must be an int32 or int64 tensor"),
        ({"input": torch.tensor([[0, 1]])}, r"input must be 2-D without offsets.*got shape \(1, 2\) with offsets"),
        ({"input": torch.tensor([0, 4, 2])}, "input holds 4 at position 1, but weight has 4 rows"),
        ({"input": torch.tensor([0, 1, -1])}, "input holds -1 at position 2"),
        ({"input": torch.tensor([2**32, 1, 2])}, "input holds 4294967296 at position 0"),
        ({"offsets": None}, r"got shape \(3,\) without offsets"),
        ({"offsets": torch.tensor([[0]])}, r"offsets must be 1-D, got shape \(1, 1\)"),
        ({"offsets": torch.tensor([0], device="meta")}, "offsets is on meta, but weight is on cpu"),
        ({"offsets": torch.tensor([1, 2])}, r"offsets\[0\] is 1, but offsets must start at 0"),
        ({"offsets": torch.tensor([0, 2, 1])}, r"offsets\[2\] is 1"),
        ({"offsets": torch.tensor([0, 4])}, r"offsets\[1\] is 4.*at most 3, the length of input"),
        ({"offsets": torch.tensor([]).long(), "include_last_offset": True}, "offsets must have at least 1 element"),
        ({"per_sample_weights": torch.zeros(2)}, r"per_sample_weights must have shape \(3,\).*got \(2,\)"),
        ({"per_sample_weights": torch.zeros(3).half()}, "per_sample_weights is torch.float16, but weight is"),
        ({"mode": "min"}, "mode must be 'sum', 'mean' or 'max', got 'min'"),
        ({"mode": "max", "sparse": True}, "sparse needs mode 'sum' or 'mean'"),
        ({"mode": "max", "scale_grad_by_freq": True}, "scale_grad_by_freq needs mode"),
        ({"mode": "max", "per_sample_weights": torch.zeros(3)}, "per_sample_weights needs mode"),
        ({"max_norm": -1}, "max_norm must be None or at least 0"),
        ({"padding_idx": 4}, "padding_idx must be an integer from -4 to 3, as weight has 4 rows, got 4"),
        ({"padding_idx": 1.5}, "padding_idx must be an integer.*got 1.5"),
        ({"weight": torch.zeros(4, 2).numpy()}, "weight must be a tensor, got .*ndarray"),
        ({"per_sample_weights": [1.0] * 3}, "per_sample_weights must be a tensor, got .*list"),
    ],
)
def test_errors(changes, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        embedding_bag(**ARGUMENTS | changes)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("input", "offsets", "name"), [([0, 4], [0], "input"), ([0, 1], [0, 3], "offsets")])
def test_a_bad_value_trips_a_device_assertion(input, offsets, name):
    program = f"""
import torch, seqtrain.ops
torch.set_default_device("cuda")
print(seqtrain.ops.embedding_bag(torch.tensor({input}), torch.zeros(4, 2), torch.tensor({offsets})).tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert f"{name} must" in result.stdout + result.stderr
