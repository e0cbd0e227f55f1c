"""`BlockLayout`, its builders, and the tables that the kernels read."""

import copy
import itertools
import pickle

import pytest
import torch

from seqtrain.ops import BlockLayout
from tests.ops.block_sparse.cases import layout_of

CPU = torch.device("cpu")


def test_the_summed_area_table():
    mask = torch.rand(5, 7) < 0.5
    counts, _ = BlockLayout(mask, 16).tables(CPU)
    assert counts.dtype == torch.int32
    assert counts.tolist() == [[mask[:row, :column].sum() for column in range(8)] for row in range(6)]


@pytest.mark.parametrize("kind", ["random", "sparse", "holes", "empty"])
def test_the_gradient_tiles(size, kind):
    layout = layout_of(size, 1000, 600, kind)
    stored, expected = layout.to_dense(torch.ones(layout.weight_shape)), []
    for row in range(0, layout.out_features, 128):
        strips = [at for at in range(0, layout.in_features, 32) if stored[row : row + 128, at : at + 32].any()]
        expected += [[row, *(strips[first:] + [-1] * 8)[:8]] for first in range(0, len(strips), 8)]
    _, tiles = layout.tables(CPU)
    assert (tiles.dtype, tiles.shape[1], tiles.tolist()) == (torch.int32, 9, expected)


def test_it_cannot_be_changed():
    mask = torch.ones(2, 3, dtype=torch.bool)
    layout = BlockLayout(mask, 8)
    mask.zero_()
    layout.mask.zero_()
    assert layout.mask.all()
    assert (layout.in_features, layout.out_features, layout.blocks, layout.density) == (24, 16, 6, 1)
    with pytest.raises(AttributeError):
        layout.block_size = 16


def test_copies_are_equal(device):
    layout = BlockLayout(layout_of(16).mask.to(device), 16)
    assert layout.tables(device)[0] is layout.tables(device)[0]
    assert len({layout, copy.copy(layout), copy.deepcopy(layout), pickle.loads(pickle.dumps(layout))}) == 1
    assert layout not in (BlockLayout(layout.mask, 32), BlockLayout(layout.mask.flip(0), 16), None)


def test_to_dense_and_back(device):
    layout = layout_of(16)
    weight = torch.randn(layout.weight_shape, device=device)
    assert torch.equal(layout.from_dense(layout.to_dense(weight).T.contiguous().T), weight)


@pytest.mark.parametrize(("density", "blocks"), [(0, 20), (0.06, 24), (0.5, 200), (1, 400)])
def test_random_has_its_density_and_no_empty_row(density, blocks):
    layout = BlockLayout.random(320, 320, 16, density)
    assert layout.blocks == blocks
    assert layout.mask.any(1).all()


def test_random_follows_its_own_seed():
    state = torch.get_rng_state()
    first, again, other = (BlockLayout.random(320, 160, 16, 0.3, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_banded():
    assert torch.equal(BlockLayout.banded(40, 40, 8, 1).mask, torch.eye(5, dtype=torch.bool))
    assert BlockLayout.banded(40, 40, 8, 3).mask.int().argmax(1).tolist() == [0, 0, 1, 2, 2]
    assert BlockLayout.banded(32, 16, 8, 2).mask.tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]]
    for rows, width in itertools.product([1, 3, 20], [1, 4, 7]):
        assert (BlockLayout.banded(56, 8 * rows, 8, width).mask.sum(1) == width).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: BlockLayout(torch.ones(2, 2), 8), "mask must be a bool tensor, got torch.float32"),
        (lambda: BlockLayout([[True]], 8), "mask must be a bool tensor"),
        (lambda: BlockLayout(torch.ones(2).bool(), 8), r"mask must be 2-D.*got shape \(2,\)"),
        (lambda: BlockLayout(torch.ones(0, 2).bool(), 8), "at least one row and column"),
        (lambda: BlockLayout(torch.tensor(True).expand(2**16, 2**16), 8), "mask may cover at most"),
        (lambda: BlockLayout(torch.ones(2, 2).bool(), 24), "block_size must be 8, 16, 32, 64 or 128, got 24"),
        (lambda: BlockLayout.random(100, 64, 32, 0.5), "in_features must be a positive multiple.*32, got 100"),
        (lambda: BlockLayout.random(64, 0, 32, 0.5), "out_features must be a positive multiple"),
        (lambda: BlockLayout.random(64, 64, 32, 25), "density must be from 0 to 1, got 25"),
        (lambda: BlockLayout.banded(64, 64, 32, 3), "width must be a whole number from 1 to 2.*got 3"),
        (lambda: BlockLayout.banded(64, 64, 32, 1.5), "width must be a whole number.*got 1.5"),
        (lambda: layout_of(8, 8, 16).from_dense(torch.ones(8, 16)), r"matrix must have shape \(16, 8\).*\(8, 16\)"),
    ],
)
def test_errors(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
