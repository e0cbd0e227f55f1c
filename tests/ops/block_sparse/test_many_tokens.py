"""A GPU has other kernels for many tokens than for few, and on Hopper others again for 16 bits."""

import pytest
import torch

from seqtrain.ops import BlockLayout
from tests.ops.block_sparse.cases import MANY_TOKENS, layout_of, problem

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("gate", [None, "fixed"])
def test_every_size_and_type(size, any_dtype, gate):
    problem("cuda", layout_of(size), MANY_TOKENS + 1, any_dtype, gate=gate).check()


@pytest.mark.parametrize("storage", ["strided", "first", "first strided"])
def test_strides_that_are_read_in_place(size, dtype, storage):
    problem("cuda", layout_of(size), MANY_TOKENS, dtype, storage=[storage] * 2).check()


@pytest.mark.parametrize("kind", ["dense", "sparse", "uneven", "holes", "empty"])
def test_layouts(size, kind):
    problem("cuda", layout_of(size, 776, 648, kind), MANY_TOKENS, torch.bfloat16).check()


@pytest.mark.parametrize("tokens", [400, 1500, 3000])
def test_fewer_tokens_make_smaller_groups_of_rows(size, tokens):
    problem("cuda", layout_of(size, 1160, 2904, "holes"), tokens, torch.bfloat16, gate="fixed").check()


def test_nan_in_what_is_skipped_goes_nowhere(size, dtype):
    mask = layout_of(size, 520, 520).mask
    cut = torch.arange(len(mask)) % 3 == 2
    case = problem("cuda", BlockLayout(mask, size), MANY_TOKENS, dtype, gate="fixed", bias=False)
    case.x[:, cut.repeat_interleave(size)] = case.dy[:, cut.repeat_interleave(size)] = torch.nan
    case.gate[(cut[:, None] | cut)[mask]] = 0
    case.weight[case.gate == 0] = torch.nan
    case.check()


def test_a_graph_repeats_the_results_bit_for_bit(size):
    case = problem("cuda", layout_of(size, 1100, 1100, "uneven"), MANY_TOKENS, torch.bfloat16, gate="fixed")
    expected, graph = case.run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run()
    for _ in range(3):
        graph.replay()
        assert all(map(torch.equal, replayed, expected))
