import numpy as np
import pytest

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.data.parallel_module import ParallelData
from seqtrain.data.sets import consecutive_ranges, mix
from seqtrain.data.speech_module import SpeechData
from seqtrain.data.text_module import TextData
from seqtrain.data.tokenizer import Tokenizer

TWO = {"new": "demo:val", "old": "demo:train"}


def epoch(data):
    return np.concatenate([plan.indices for plan in data.samplers["train"]])


@pytest.mark.parametrize("seed", range(5))
def test_each_set_gets_its_share_of_the_length_and_loses_no_item(seed):
    rng = np.random.default_rng(seed)
    ranges = consecutive_ranges(dict(zip("abc", rng.integers(100, 900, 3).tolist(), strict=True)))
    lengths = np.concatenate([rng.uniform(1, 2, len(items)) * rng.uniform(1, 9) for items in ranges.values()])
    usable = np.flatnonzero(rng.random(len(lengths)) < 0.9)
    weights = rng.uniform(1, 9, 3)
    items = mix(ranges, dict(zip("abc", weights.tolist(), strict=True)), lengths, usable)
    assert set(items) == set(usable)
    shares = np.array([lengths[items[np.isin(items, own)]].sum() for own in ranges.values()])
    assert shares / shares.sum() == pytest.approx(weights / weights.sum(), abs=0.01)


def test_speech_is_mixed_by_seconds():
    data = SpeechData(train=TWO, weights={"new": 3, "old": 1})
    items = epoch(data)
    seconds = np.array([utterance.duration for utterance in data.utterances["train"]])[items]
    assert seconds[np.isin(items, data.sets["train"]["new"])].sum() / seconds.sum() == pytest.approx(0.75, abs=0.01)


def test_pairs_are_mixed_by_target_pieces():
    data = ParallelData(train={"new": "demo:val", "old": ["demo:test"] * 3}, weights={"new": 3, "old": 1})
    data.build_datasets(Tokenizer.train(data.training_texts(), "char", 0))
    items = epoch(data)
    pieces = data.datasets["train"].targets.lengths[items]
    assert pieces[np.isin(items, data.sets["train"]["new"])].sum() / pieces.sum() == pytest.approx(0.75, abs=0.01)


def test_text_is_mixed_in_batches_of_one_shape_and_each_set_has_its_end_held_out(tmp_path):
    for letter, count in {"a": 1000, "b": 7000}.items():
        (tmp_path / letter).write_text(letter * count)
    data = TextData(train={name: str(tmp_path / name) for name in "ab"}, weights={"a": 2, "b": 1}, batch_tokens=56)
    data.build_datasets(LosslessTokenizer(), 8, tmp_path / "cache")
    labels = np.stack([data.datasets["train"][plan].labels for plan in data.samplers["train"]])
    assert (labels == ord("a")).mean() == pytest.approx(2 / 3, abs=0.01)
    assert list(data.sets["val"]) == ["a", "b"]
    with pytest.raises(InputError, match="set a is shorter than the model's context"):
        data.build_datasets(LosslessTokenizer(), 2000, tmp_path / "cache")


@pytest.mark.parametrize(
    ("train", "weights", "message"),
    [
        (["demo:val"], [1], "a weight for each named set"),
        (TWO, {"new": 1}, "a weight for each named set"),
        (TWO, {"new": 1, "old": 0}, "must be positive"),
        (TWO, {"new": 1, "old": 1e-12}, "so uneven"),
        ({"a/b": "demo:val"}, None, "a set's name"),
        ({"a": None}, None, "names no data"),
    ],
)
def test_mistakes_are_named(train, weights, message):
    with pytest.raises(InputError, match=message):
        SpeechData(train=train, weights=weights)
