"""Sequences too long for the reference to hold all scores. A sample of the queries alone has an upstream gradient."""

import pytest
import torch

from seqtrain.ops.attention import reference
from tests.ops.attention.cases import fixed, problem, random_blocks, strided, window
from tests.ops.comparison import BOUNDS, assert_close, result_and_gradients

pytestmark = pytest.mark.cuda

STRETCH = 100


def check_sample(case, ends):
    """Checks the last item and head, at the queries before each of `ends`. They are the last queries of a prefix."""
    rows = torch.cat([torch.arange(end - STRETCH, end) for end in ends])
    upstream = case.upstream[-1:, -1:, rows]
    case.upstream.zero_()[-1:, -1:, rows] = upstream

    def define(q, k, v):
        prefixes = ((q[:, :, end - STRETCH : end], k[:, :, :end], v[:, :, :end]) for end in ends)
        return torch.cat([reference.block_sparse_attention(*prefix, case.pattern) for prefix in prefixes], 2)

    output, *gradients = case.run()
    assert output.isfinite().all()
    assert not any(gradient[:-1].any() or gradient[:, :-1].any() for gradient in gradients)
    actual = [output[-1:, -1:, rows], *(gradient[-1:, -1:] for gradient in gradients)]
    expected = result_and_gradients(define, [x[-1:, -1:].double() for x in case.leaves], upstream)
    for name, ours, theirs in zip(["output", "dq", "dk", "dv"], actual, expected, strict=True):
        assert_close(ours, theirs, BOUNDS[case.q.dtype], f"{name} of {case}")


def usual_patterns(length):
    blocks = random_blocks(64, length, length, causal=True, density=0.1)
    return [fixed(128, 32), fixed(128, 8), strided(128), window(512), blocks]


@pytest.mark.parametrize(
    ("length", "depth", "dtype"),
    [(12288, 64, torch.bfloat16), (12288, 128, torch.float16), (12288, 32, torch.float32), (65536, 64, torch.bfloat16)],
    ids=str,
)
def test_long_sequences(length, depth, dtype):
    for pattern in usual_patterns(length):
        check_sample(problem("cuda", pattern, length, dtype=dtype, depth=depth), [STRETCH, length // 3, length])


def test_every_row_of_more_tiles_than_a_gpu_holds():
    for pattern in usual_patterns(2500):
        problem("cuda", pattern, 2500, dtype=torch.bfloat16, batch=3, heads=(6, 3), depth=64).check()


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[1] < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    case = problem("cuda", strided(128), 16384, dtype=torch.bfloat16, batch=33, heads=(32, 32), depth=128)
    assert case.q[:-1].numel() >= 2**31
    check_sample(case, [5000, 16384])
