"""What the patterns mean, and how they behave as values."""

import copy
import dataclasses
import pickle

import pytest
import torch

from seqtrain.ops import AttentionPattern
from seqtrain.ops.attention.reference import visible
from tests.ops.attention.cases import fixed, strided, window

from_blocks = AttentionPattern.from_blocks
MASK = torch.tensor([[True, False, True], [False, True, True]])


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        (fixed(5, 2), [3, 4, 8, 9, 10, 11, 12]),  # its own block so far, and the last two of each earlier one
        (fixed(5, 0), [10, 11, 12]),
        (strided(4), [0, 4, 8, 9, 10, 11, 12]),  # the last four, and every fourth back
        (window(3), [10, 11, 12]),
        (window(1), [12]),
    ],
    ids=str,
)
def test_what_position_12_sees(pattern, keys):
    assert visible(pattern, 20, 20)[12].nonzero().flatten().tolist() == keys
    assert visible(pattern, 1, 13)[0].nonzero().flatten().tolist() == keys


@pytest.mark.parametrize(
    ("pattern", "percent"), [(fixed(128, 32), 25.8), (fixed(128, 8), 7.2), (strided(128), 2.8), (window(512), 8.2)]
)
@pytest.mark.slow
def test_shares_of_the_causal_pairs(pattern, percent):
    pairs = sum(int(visible(pattern, 512, end).sum()) for end in range(512, 12288 + 1, 512))
    assert round(100 * pairs / (12288 * 12289 / 2), 1) == percent


def test_a_mask_of_blocks_is_enlarged_and_cut_to_size():
    enlarged = MASK.repeat_interleave(16, 0).repeat_interleave(16, 1)[None, :20, :40]
    assert torch.equal(visible(from_blocks(MASK, 16), 20, 40), enlarged)
    assert torch.equal(visible(from_blocks(MASK, 16, causal=True), 20, 40), enlarged.tril(20))


def test_a_square_causal_mask_describes_positions():
    pattern = from_blocks(torch.rand(2, 5, 5) < 0.5, 16, causal=True)
    assert torch.equal(visible(pattern, 7, 50), visible(pattern, 80, 80)[:, 43:50, :50])


def distinct_patterns():
    masks = [from_blocks(MASK, 16), from_blocks(~MASK, 16), from_blocks(MASK, 32), from_blocks(MASK, 16, causal=True)]
    return [fixed(8, 2), fixed(8, 3), strided(8), window(8), from_blocks(torch.stack([MASK, MASK]), 16), *masks]


def test_equality():
    for row, pattern in enumerate(distinct_patterns()):
        assert [column for column, other in enumerate(distinct_patterns()) if pattern == other] == [row]
    assert len({*distinct_patterns(), *distinct_patterns()}) == len(distinct_patterns())


def test_copies():
    for pattern in distinct_patterns():
        assert pickle.loads(pickle.dumps(pattern)) == pattern
        assert copy.deepcopy(pattern) is pattern


def test_a_pattern_cannot_be_changed():
    mask = MASK.clone()
    pattern = from_blocks(mask, 16)
    mask.fill_(False)
    pattern.blocks.fill_(False)
    assert torch.equal(pattern.blocks[0], MASK)
    with pytest.raises(dataclasses.FrozenInstanceError):
        pattern.size = 32


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (fixed, (0, 0), "block must be an integer from 1 to 268435456, got 0"),
        (fixed, (16, 17), "summary must be an integer from 0 to 16, got 17"),
        (strided, (2.0,), "stride must be an integer.*got 2.0"),
        (window, (-1,), "size must be an integer from 1"),
        (AttentionPattern, ("strided", 0), "stride must be an integer from 1"),
        (AttentionPattern, ("dense", 4), "make an AttentionPattern with its method"),
        (AttentionPattern, ("blocks", 16), "make an AttentionPattern with its method"),
        (AttentionPattern, ("window", 4, 0, False), "make an AttentionPattern with its method"),
        (from_blocks, (MASK.float(), 16), "mask must be a bool tensor, got torch.float32"),
        (from_blocks, (MASK.tolist(), 16), "mask must be a bool tensor"),
        (from_blocks, (MASK[0], 16), r"mask must be \(\[heads,\] q_blocks, k_blocks\).*got shape \(3,\)"),
        (from_blocks, (MASK[:0], 16), r"not empty, got shape \(0, 3\)"),
        (from_blocks, (MASK, 8), "block_size must be an integer from 16"),
        (from_blocks, (MASK, 24), "block_size must be a multiple of 16, got 24"),
    ],
)
def test_errors(make, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(*arguments)
