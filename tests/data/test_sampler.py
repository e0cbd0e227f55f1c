from collections import Counter

import numpy as np
import pytest

from seqtrain.data.errors import InputError
from seqtrain.data.loader import Shares
from seqtrain.data.sampler import LengthBatchSampler


@pytest.mark.parametrize("seed", range(25))
def test_epochs_cover_every_item_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(1, 1, rng.integers(1, 300)).round(rng.integers(3))
    budget, repeat = rng.uniform(5, 200), int(rng.integers(1, 4))
    sampler = LengthBatchSampler(lengths, budget, buckets=int(rng.integers(1, 40)), repeat=repeat, seed=seed)
    for epoch in range(2):
        batches = [plan.indices for plan in sampler.plans(epoch)]
        assert len(batches) == len(sampler)
        assert Counter(index for batch in batches for index in batch) == dict.fromkeys(range(len(lengths)), repeat)
        assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= budget for batch in batches)
        largest = [lengths[plan.indices] for plan in sampler.largest()]
        assert max(len(batch) * batch.max() for batch in largest) >= max(len(b) * lengths[b].max() for b in batches)
        assert largest[0].max() == lengths.max()


def test_the_order_is_a_function_of_seed_and_epoch():
    def plans(seed, *epochs):
        sampler = LengthBatchSampler(np.linspace(1, 10, 200), 40, seed=seed)
        for epoch in epochs:
            last = list(sampler.plans(epoch))
        return last

    assert plans(1, 0, 1, 2) == plans(1, 2)
    for other in (plans(1, 1), plans(2, 2)):
        assert {frozenset(plan.indices) for plan in other} != {frozenset(plan.indices) for plan in plans(1, 2)}


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_take_the_same_steps_on_even_shares_of_the_same_batches(ranks):
    lengths = np.random.default_rng(ranks).uniform(1, 20, 3000)
    sampler = LengthBatchSampler(lengths, 1000, seed=0)
    shares = [Shares(sampler, rank, ranks, done={2: 5}) for rank in range(ranks)]
    for whole, *parts in zip(list(sampler.plans(2))[5:], *shares, strict=True):
        assert sorted(index for part in parts for index in part.indices) == sorted(whole.indices)
        assert {part.seed for part in parts} == {whole.seed}
        work = [len(part.indices) * lengths[part.indices].max() for part in parts]
        assert min(work) > 0.6 * max(work)


def test_zero_lengths_and_no_items():
    assert [plan.indices for plan in LengthBatchSampler([0.0, 0.0], 10)] == [[0, 1]]
    assert list(LengthBatchSampler([], 10)) == []


def test_batches_of_real_lengths_are_full_and_barely_padded(test_data):
    lengths = np.genfromtxt(test_data / "librispeech_lengths.tsv", usecols=0)
    lengths = lengths[~np.isnan(lengths)]
    sampler = LengthBatchSampler(lengths, 15000, seed=0)
    assert lengths.sum() / sum(len(plan.indices) * lengths[plan.indices].max() for plan in sampler) > 0.95
    assert lengths.sum() / (15000 * len(sampler)) > 0.9


def test_refuses_an_empty_budget():
    with pytest.raises(InputError, match="must be positive"):
        LengthBatchSampler([1.0], 0)
