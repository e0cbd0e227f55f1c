"""`EmbeddingBag` in the place of torch's."""

import copy

import pytest
import torch
from torch import nn

from seqtrain.ops import EmbeddingBag, embedding_bag
from tests.ops.embedding_bag.cases import problem


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "max", "padding_idx": -1},
        {"mode": "sum", "sparse": True, "include_last_offset": True},
        {"max_norm": 1.5, "norm_type": 1.0},
    ],
    ids=str,
)
def test_trains_as_torchs_module_does(device, options):
    torch.manual_seed(0)
    theirs, ours = nn.EmbeddingBag(30, 6, **options, device=device), EmbeddingBag(30, 6, **options, device=device)
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    case = problem(device, [3, 0, 9, 4], 30, 6, include_last_offset=options.get("include_last_offset", False))
    for module in (theirs, ours):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            # With max_norm, the second call changes the table before the first one's backward pass.
            (module(case.input, case.offsets) * module(case.input.flip(0), case.offsets)).sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("indices", [[4], [4, 1, 4, 7]])
def test_a_sparse_gradient_is_still_coalesced_in_the_parameter(device, indices):
    module = EmbeddingBag(9, 3, sparse=True, device=device)
    module(torch.tensor([indices], device=device)).sum().backward()
    assert module.weight.grad.is_coalesced()
    assert module.weight.grad.indices().tolist() == [sorted(set(indices))]


def test_from_pretrained_is_frozen_and_can_be_copied(device):
    case = problem(device, (4, 3), 9, 5, ("mean", True))
    module = copy.deepcopy(EmbeddingBag.from_pretrained(case.table))
    assert type(module) is EmbeddingBag
    result = module(case.input, per_sample_weights=case.weights)
    assert not result.requires_grad
    assert torch.equal(result, case.bind(embedding_bag)(*case.leaves))


def test_max_norm_leaves_ignored_indices_alone(device):
    table = torch.full((3, 4), 2.0, device=device)
    input, offsets = torch.tensor([1, 2, 99], device=device), torch.tensor([0, 1], device=device)
    embedding_bag(input, table, offsets, max_norm=1, include_last_offset=True)
    assert table.norm(dim=1).tolist() == pytest.approx([4, 1, 4])


def test_a_jagged_input(device):
    case = problem(device, [2, 0, 5], 9, 4, include_last_offset=True)
    input, weights = (torch.nested.nested_tensor_from_jagged(x, case.offsets) for x in (case.input, case.weights))
    result = embedding_bag(input, case.table, mode="sum", per_sample_weights=weights)
    assert torch.equal(result, case.bind(embedding_bag)(*case.leaves))
    with pytest.raises(ValueError, match="takes no offsets"):
        embedding_bag(input, case.table, case.offsets)
    with pytest.raises(ValueError, match="per_sample_weights must be nested"):
        embedding_bag(input, case.table, per_sample_weights=case.weights)
