import json
import multiprocessing
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from seqtrain.data import speech_module
from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError, UnreadableItem
from seqtrain.data.sampler import BatchPlan
from seqtrain.data.speech_module import SpeechData
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.utterance import Utterance

AUGMENTED = {"speeds": [0.9, 1.0, 1.1], "gain_db": 6}


def speech_data(**options):
    data = SpeechData(**{"train": "demo:val", "val": "demo:val", "batch_seconds": 20} | options)
    data.build_datasets(Tokenizer.train(data.training_texts(), "word", 20), 8000)
    return data


def test_batches_depend_on_neither_workers_nor_the_cache():
    expected = list(speech_data(**AUGMENTED, repeat=2).train_dataloader())
    actual = list(speech_data(**AUGMENTED, repeat=2, workers=2, cache_seconds=30).train_dataloader())
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_only_training_audio_is_perturbed():
    data = speech_data(**AUGMENTED, pad_seconds=0.5)
    for loader, expected_speeds in ((data.train_dataloader(), {0.9, 1.0, 1.1}), (data.val_dataloader(), {1.0})):
        speeds = set()
        for batch in loader:
            assert batch.audio.shape[1] % 4000 == 0
            for _, length, labels, label_count, index in zip(*batch, strict=True):
                utterance = data.utterances["val"][index]
                speeds.add(round(utterance.duration * 8000 / length.item(), 2))
                assert data.datasets["val"].tokenizer.decode(labels[:label_count].tolist()) == utterance.text
        assert speeds == expected_speeds


def test_duration_limits_apply_to_training_alone(warnings):
    data = speech_data(min_duration=1, max_duration=2)
    assert list(data.utterances["train"]) == [item for item in data.utterances["val"] if 1 <= item.duration <= 2]
    assert len(data.utterances["train"]) < len(data.utterances["val"]) == 108
    assert f"left out {108 - len(data.utterances['train'])} of 108" in warnings[0]
    with pytest.raises(InputError, match="none of the 108"):
        speech_data(max_duration=0.01)


def test_a_clip_is_perturbed_alike_in_any_part_of_its_batch():
    dataset = speech_data(**AUGMENTED).datasets["train"]
    whole, part = (dataset[BatchPlan(indices, 5)] for indices in ([0, 1, 2, 3, 4, 5], [5, 2]))
    for row, index in enumerate(part.indices):
        length = part.audio_lengths[row]
        assert length == whole.audio_lengths[index]
        assert torch.equal(part.audio[row, :length], whole.audio[index, :length])


def test_a_corrupt_file_is_raised_with_its_index(tmp_path):
    (tmp_path / "bad.wav").write_text("not audio")
    (tmp_path / "m.jsonl").write_text(json.dumps({"audio_filepath": "bad.wav", "duration": 1, "text": "one"}))
    data = speech_data(train=["demo:val", str(tmp_path / "m.jsonl")])
    with pytest.raises(UnreadableItem, match=r"^\S+bad.wav: cannot read the audio") as raised:
        data.datasets["train"][BatchPlan([3, 108], 0)]
    assert data.item_name("train", raised.value.index) == str(tmp_path / "bad.wav")


def write_manifest(path, texts, **fields):
    audio = str(read_corpus("demo:val")[0].path)
    entries = ({"audio_filepath": audio, "duration": 1, "text": text} | fields for text in texts)
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return str(path)


def test_audio_much_shorter_than_its_duration_is_unreadable(tmp_path):
    length = Utterance.from_file(read_corpus("demo:val")[0].path).duration
    near, far = (write_manifest(tmp_path / f"{extra}.jsonl", ["one"], duration=length + extra) for extra in (0.1, 1))
    dataset = speech_data(train=[near, far]).datasets["train"]
    assert dataset[BatchPlan([0], 0)].audio_lengths.item() == round(length * 8000)
    with pytest.raises(UnreadableItem, match="is said to end at"):
        dataset[BatchPlan([1], 0)]


def test_workers_fill_one_cache(monkeypatch):
    data = speech_data(**AUGMENTED, workers=2, cache_seconds=1000)
    batches = list(data.train_dataloader())
    monkeypatch.setattr(Utterance, "read", None)
    torch.testing.assert_close(
        [data.datasets["train"][plan] for plan in data.samplers["train"]], batches, atol=0, rtol=0
    )


def test_the_index_has_no_python_object_for_each_utterance(tmp_path):
    pickled = pickle.dumps(SpeechData(train=write_manifest(tmp_path / "m.jsonl", map(str, range(5000)))))
    before = sys.getallocatedblocks()
    data = pickle.loads(pickled)
    assert sys.getallocatedblocks() - before < 1000
    assert [utterance.text for utterance in data.utterances["train"][-2:]] == ["4998", "4999"]


def test_workers_copy_none_of_the_index_in_any_epoch(tmp_path, monkeypatch):
    texts = [f"{number} {'a' * 4000}" for number in range(10_000)]
    data = SpeechData(train=write_manifest(tmp_path / "m.jsonl", texts, duration=0.01), batch_seconds=2, workers=2)
    data.build_datasets(Tokenizer.train(["one"], "word", 5), 8000)
    monkeypatch.setattr(Utterance, "read", lambda *_: np.zeros(80, np.float32))
    monkeypatch.setattr(Tokenizer, "encode", lambda *_: [1])

    def private_bytes():
        reports = [Path(f"/proc/{pid}/smaps_rollup").read_text().split() for pid in workers]
        return 1024 * sum(int(words[words.index("Private_Dirty:") + 1]) for words in reports)

    others, loader = multiprocessing.active_children(), data.train_dataloader()
    for _ in zip(range(6), loader, strict=False):
        workers = [child.pid for child in multiprocessing.active_children() if child not in others]
    assert len(workers) == 2
    before = private_bytes()
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        assert sum(len(batch.indices) for batch in loader) == len(texts)
    assert private_bytes() - before < sum(map(len, texts))  # a list of strings gives twice that


def test_a_tokenizer_learned_from_a_sample_spells_every_transcript(tmp_path, monkeypatch):
    monkeypatch.setattr(speech_module, "_TOKENIZER_BYTES", 500)
    texts = ["one two"] * 2000
    texts[0], texts[777], texts[-1] = "é", "one 日本", "Q"
    data = SpeechData(train=write_manifest(tmp_path / "m.jsonl", texts))
    assert data.training_texts() == data.training_texts()
    assert len(data.training_texts()) < 100
    tokenizer = Tokenizer.train(data.training_texts(), "bpe", 30)
    assert all(tokenizer.decode(tokenizer.encode(text)) == text for text in texts)
