import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from seqtrain.ops import clip_grad_norm_, clip_grad_value_
from tests.ops.rowwise.cases import set_gradients, table_and_bias


@pytest.mark.parametrize("count", [0, 40])
@pytest.mark.parametrize(
    ("clip", "arguments"),
    [
        (clip_grad_norm_, [0.5]),
        (clip_grad_norm_, [1000]),
        (clip_grad_norm_, [0.5, 1]),
        (clip_grad_norm_, [0.5, math.inf]),
        (clip_grad_value_, [0.5]),
    ],
)
def test_clipping_equals_torchs_on_dense_gradients(device, clip, arguments, count):
    ours, theirs = table_and_bias(device), table_and_bias(device)
    set_gradients(*ours, seed=1, count=count)
    for mixed, dense in zip(ours, theirs, strict=True):
        dense.grad = mixed.grad.to_dense().clone()
    unused = torch.ones(1, device=device, requires_grad=True)
    assert_close(clip(iter([*ours, unused]), *arguments), getattr(nn.utils, clip.__name__)(theirs, *arguments))
    assert ours[0].grad.is_coalesced()
    assert_close([parameter.grad.to_dense() for parameter in ours], [parameter.grad for parameter in theirs])


def test_a_norm_may_exceed_float16_and_types_may_mix(device):
    table, bias = table_and_bias(device, torch.float16)[0], table_and_bias(device)[1]
    table.grad, bias.grad = torch.full_like(table, 2**14).to_sparse(1), torch.full_like(bias, 2**14)
    root = math.sqrt(table.numel() + bias.numel())
    assert clip_grad_norm_([table, bias], 16 * root).item() == pytest.approx(2**14 * root)
    assert_close([table.grad.to_dense(), bias.grad], [torch.full_like(table, 16), torch.full_like(bias, 16)])


def test_tables_whose_gradients_share_their_values_are_clipped_once(device):
    tables = nn.ModuleList(nn.Embedding(5, 8, sparse=True, device=device) for _ in range(2))
    sum(table(torch.tensor([3], device=device)) for table in tables).backward(torch.ones(1, 8, device=device))
    assert clip_grad_norm_(tables.parameters(), 1).item() == pytest.approx(4)
    for table in tables:
        assert_close(table.weight.grad.values(), torch.full((1, 8), 0.25, device=device))


def test_no_gradient_has_a_norm_of_zero():
    assert clip_grad_norm_(torch.ones(2, requires_grad=True), 1) == 0


def test_a_wrong_limit_is_named():
    with pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_([], -1)
    with pytest.raises(ValueError, match="norm_type"):
        clip_grad_norm_([], 1, 0)
    with pytest.raises(ValueError, match="clip_value"):
        clip_grad_value_([], -1)
