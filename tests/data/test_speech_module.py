import json

import pytest
import torch

from seqtrain.data.errors import InputError, UnreadableItem
from seqtrain.data.sampler import BatchPlan
from seqtrain.data.speech_module import SpeechData
from seqtrain.data.tokenizer import Tokenizer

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


def test_duration_limits_apply_to_training_alone():
    data = speech_data(min_duration=1, max_duration=2)
    assert data.utterances["train"] == [item for item in data.utterances["val"] if 1 <= item.duration <= 2]
    assert len(data.utterances["train"]) < len(data.utterances["val"]) == 108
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
