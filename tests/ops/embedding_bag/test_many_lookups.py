"""With many lookups, a GPU sorts them for the backward pass on a second stream, during the forward pass."""

import pytest
import torch

from seqtrain.ops import embedding_bag
from tests.ops.comparison import result_and_gradients
from tests.ops.embedding_bag.cases import MANY_LOOKUPS, POOLINGS, problem

pytestmark = pytest.mark.cuda

SIZES = [64, 0] * (MANY_LOOKUPS // 64)


@pytest.mark.parametrize("pooling", POOLINGS, ids=str)
def test_matches_the_reference(pooling):
    problem("cuda", SIZES, 50_000, 24, pooling, skew=9, spare=5, padding_idx=3).check()


def test_scaling_by_frequency():
    problem("cuda", SIZES, 50_000, 24, dtype=torch.bfloat16, skew=9, scale_grad_by_freq=True).check()


def test_a_second_backward_pass_and_the_sparse_gradient_agree():
    case = problem("cuda", SIZES, 50_000, 24, skew=9)
    result = case.bind(embedding_bag)(case.table.requires_grad_(), case.weights)
    upstream = torch.randn_like(result)
    first, second = (torch.autograd.grad(result, case.table, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    sparse = result_and_gradients(case.bind(embedding_bag, sparse=True), case.leaves, upstream)[1]
    torch.testing.assert_close(sparse.to_dense(), first, rtol=1e-4, atol=1e-3)


def test_a_graph_replays_both_streams():
    case = problem("cuda", SIZES, 50_000, 24, skew=9)
    upstream = torch.randn(case.result_shape, device="cuda")
    case.bind(embedding_bag)(*case.leaves)  # loads the kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = result_and_gradients(case.bind(embedding_bag), case.leaves, upstream)
    for rows in (5, 50_000):
        case.input.random_(rows)
        graph.replay()
        assert all(map(torch.equal, captured, result_and_gradients(case.bind(embedding_bag), case.leaves, upstream)))
