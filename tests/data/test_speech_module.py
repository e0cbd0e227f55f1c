import json

import pytest
import torch

from seqtrain.data.errors import InputError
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


def test_a_worker_reports_corrupt_audio_without_a_traceback(tmp_path):
    (tmp_path / "bad.wav").write_text("not audio")
    (tmp_path / "m.jsonl").write_text(json.dumps({"audio_filepath": "bad.wav", "duration": 1, "text": "one"}))
    data = speech_data(train=str(tmp_path / "m.jsonl"), workers=1)
    with pytest.raises(InputError, match=r"^\S+bad.wav: cannot read the audio"):
        data.on_before_batch_transfer(next(iter(data.train_dataloader())), 0)
