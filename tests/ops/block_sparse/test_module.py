"""`BlockSparseLinear`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from seqtrain.ops import BlockLayout, BlockSparseLinear


def layer_of(device="cpu", size=16, density=0.5, seed=0, **options):
    layer = BlockSparseLinear(BlockLayout.random(96, 64, size, density, seed=seed), device=device, **options)
    if layer.gate is not None:
        nn.init.normal_(layer.gate)
    return layer


def assert_same_function(first, second):
    x = torch.randn(3, 5, first.in_features, device=first.weight.device)
    torch.testing.assert_close(first(x), second(x))


def test_each_row_starts_with_the_variance_of_a_dense_layer():
    mask = torch.arange(32) < torch.tensor([32, 1, 0, 6])[:, None]
    layer = BlockSparseLinear(BlockLayout(mask, 32), gated=True)
    variances = layer.to_dense().weight.square().sum(1).view(4, 32).mean(1)
    torch.testing.assert_close(variances, torch.tensor([1, 1, 0, 1]) / 3, atol=0.03, rtol=0)
    bounds = torch.tensor([32 * 32, 32, torch.inf, 6 * 32]).rsqrt()
    torch.testing.assert_close(layer.bias.view(4, 32).abs().amax(1), bounds, atol=0, rtol=0.2)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"gated": True}], ids=str)
def test_to_dense_computes_the_same(device, options):
    layer = layer_of(device, **options)
    assert_same_function(layer, layer.to_dense())


def test_from_dense_keeps_the_largest_blocks(device):
    linear = nn.Linear(96, 64, device=device)
    assert_same_function(BlockSparseLinear.from_dense(linear, 16, 1.0, gated=True), linear)
    large = BlockLayout.random(96, 64, 16, 0.25)
    with torch.no_grad():
        linear.weight += large.to_dense(-torch.ones(large.weight_shape, device=device))
    layer = BlockSparseLinear.from_dense(linear, 16, 0.25)
    assert layer.layout == large
    assert torch.equal(layer.weight, large.from_dense(linear.weight))


def test_pruning_then_compaction(device):
    layer = layer_of(device, density=0.75, gated=True)
    layer.gate.requires_grad_(False)
    strongest = (layer.weight.norm(dim=(1, 2)) * layer.gate.abs()).topk(6).indices.sort().values
    layer.prune(0.25)
    pruned = layer.to_dense()
    assert torch.equal(layer.compact().nonzero()[:, 0], strongest)
    assert (layer.layout.blocks, layer.weight.requires_grad, layer.gate.requires_grad) == (6, True, False)
    assert_same_function(layer, pruned)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("other", [{"seed": 1}, {"density": 0.9}, {"size": 32}], ids=str)
def test_a_state_dict_brings_its_layout(device, other, assign):
    source, target = (nn.Sequential(layer_of(device, gated=True, **options)) for options in (other, {}))
    torch.save(source.state_dict(), file := io.BytesIO())
    file.seek(0)
    state = torch.load(file, weights_only=True)
    target.load_state_dict(state, assign=assign)
    assert list(state) == ["0.weight", "0.bias", "0.gate", "0.mask"]
    assert target[0].layout == source[0].layout
    assert_same_function(source[0], target[0])


def test_loading_the_same_layout_keeps_the_parameters():
    layer = layer_of()
    weight, layout = layer.weight, layer.layout
    layer.load_state_dict(layer_of().state_dict())
    assert layer.weight is weight
    assert layer.layout is layout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": None}, 'Missing key.*"mask"'),
        ({"mask": torch.ones(2, 2).bool()}, "whose features differ"),
        ({"mask": torch.ones(4, 6).bool()}, r"weight must have shape \(24, 16, 16\)"),
        ({"mask": torch.ones(4, 6).bool(), "weight": None}, "comes without a weight"),
    ],
)
def test_a_state_dict_that_does_not_fit(changes, message):
    layer = layer_of()
    state = {name: value for name, value in (layer.state_dict() | changes).items() if value is not None}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert layer.layout == layer_of().layout


def test_copies_and_moves(device):
    layer = layer_of(gated=True).to(device)
    assert_same_function(layer, copy.deepcopy(layer))
    assert_same_function(layer, pickle.loads(pickle.dumps(layer)))


def test_it_can_be_made_on_the_meta_device(device):
    with torch.device("meta"):
        layer = layer_of(None)
        assert layer(torch.empty(7, 96)).shape == (7, 64)
    layer.to_empty(device=device).reset_parameters()
    assert_same_function(layer, layer.to_dense())


def test_pruning_needs_gates():
    with pytest.raises(ValueError, match="prune needs a layer that was made with gated=True"):
        layer_of().prune(0.1)
