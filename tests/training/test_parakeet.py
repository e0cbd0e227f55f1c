import json
import os
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch

import seqtrain
from seqtrain.data.audio import pad_audio
from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.pretrained.parakeet_weights import to_parakeet
from tests.models.tiny_parakeet import TEXTS, Oracle, demo_clips, save_tiny_parakeet

REAL = "nvidia/parakeet-tdt-0.6b-v3"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_parakeet(tmp_path_factory.mktemp("parakeet"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def hub(monkeypatch, copy):
    """Stands in for the hub, which has one model, and lists the files that each request asks for."""
    requests = []

    def snapshot_download(name, allow_patterns):
        requests.append(allow_patterns)
        if name != "someone/tiny":
            raise RuntimeError("404 Client Error\nand much more")
        return str(copy)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(copy.parent)
    return requests


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def relative_error(actual, expected):
    return (actual.cpu() - expected).norm() / expected.norm()


@torch.no_grad()
def assert_agrees(recognizer, oracle, clips, device):
    inputs, (audio, lengths) = oracle.inputs(clips), (tensor.to(device) for tensor in pad_audio(clips, 8000))
    expected = oracle.model.encoder(**inputs)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        stages = [
            (recognizer.model.features(audio, lengths), inputs["input_features"], inputs["attention_mask"]),
            (recognizer.model.encode(audio, lengths), expected.last_hidden_state, expected.attention_mask),
        ]
        transcripts = recognizer.transcribe(clips)
    for (ours, counts), theirs, mask in stages:
        assert counts.tolist() == mask.sum(1).tolist()
        for row, count in enumerate(counts):
            assert relative_error(ours[row, :count], theirs[row, :count]) < 1e-4
    assert transcripts == oracle.transcribe(clips)
    assert len(set(transcripts)) == len(clips)


@pytest.mark.parametrize("variant", [{}, {"tdt": False, "bias": True, "subsampling": 4}], ids=["tdt", "rnnt"])
def test_features_encoder_outputs_and_transcripts_agree_with_transformers(tmp_path, variant, device):
    save_tiny_parakeet(tmp_path, **variant)
    assert_agrees(seqtrain.load(tmp_path, device=device), Oracle(tmp_path), demo_clips(), device)


def test_loss_and_gradients_agree_with_transformers(folder, device):
    model, oracle, clips = seqtrain.load(folder, device=device).model, Oracle(folder), demo_clips(3)
    model.predictor.train()  # or cuDNN's LSTM has no backward pass
    inputs = oracle.inputs(clips, ["one two three", "nine", "four four"])
    lengths = (inputs["labels"] != oracle.model.config.pad_token_id).sum(1)
    expected = oracle.model(**inputs, reduction="sum").loss
    expected.backward()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        loss = model(*(tensor.to(device) for tensor in (*pad_audio(clips), inputs["labels"], lengths)))["loss"]
        loss.backward()
    assert relative_error(loss, expected) < 1e-5
    gradients = to_parakeet({name: parameter.grad for name, parameter in model.named_parameters()})
    oracle.model.decoder.embedding.weight.grad[-1] = 0  # our blank's row does not train, nor does NeMo's
    for name, parameter in oracle.model.named_parameters():
        assert relative_error(gradients[name], parameter.grad) < 1e-3, name


def test_labels_agree_with_transformers(folder):
    ours, theirs = seqtrain.load(folder).tokenizer, Oracle(folder).processor.tokenizer
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS, add_special_tokens=False)["input_ids"]
    assert ours.unknown_pieces("one é") == ["é"]


@pytest.mark.parametrize("samples", [0, 1, 159, 160, 321])
def test_the_shortest_and_silent_clips_give_finite_outputs(folder, samples):
    model = seqtrain.load(folder, device="cpu").model
    for clip in (np.zeros(samples), np.random.default_rng(0).uniform(-1, 1, samples)):
        encoded, frame_counts = model.encode(*pad_audio([clip]))
        assert frame_counts.tolist() == [1]
        assert encoded.isfinite().all()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda config: config.update(model_type="whisper"), "model_type is 'whisper'"),
        ("config.json", lambda config: config.pop("durations"), "lacks the entry 'durations'"),
        ("config.json", lambda config: config.update(blank_token_id=0), "blank_token_id is 0"),
        ("config.json", lambda config: config.update(vocab_size=99, blank_token_id=98), "no piece for label 41"),
        ("config.json", lambda config: config["encoder_config"].update(hidden_act="gelu"), "hidden_act is 'gelu'"),
        ("config.json", lambda config: config["encoder_config"].update(num_hidden_layers=1), "do not fit.*blocks.1"),
        ("processor_config.json", lambda config: config["feature_extractor"].update(n_fft=1024), "n_fft is 1024"),
        ("tokenizer.json", lambda config: config.update(pre_tokenizer=None), "not one of SentencePiece's"),
    ],
)
def test_a_model_that_we_would_compute_differently_is_refused(copy, name, change, message):
    edit(copy / name, change)
    with pytest.raises(InputError, match=message):
        seqtrain.load(copy)


@pytest.mark.parametrize("name", ["config.json", "processor_config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=name):
        seqtrain.load(copy)
    (copy / name).unlink()
    with pytest.raises(InputError, match=name):
        seqtrain.load(copy)


def test_a_hub_name_is_downloaded_without_any_code(hub):
    assert Checkpoint.read("someone/tiny").config["model"]["encoder"]["dim"] == 32
    assert {name.rpartition(".")[2] for request in hub for name in request} == {"json", "safetensors", "model"}
    with pytest.raises(InputError, match=r"no such checkpoint or run here.*hub: 404 Client Error$"):
        Checkpoint.read("someone/else")


def test_the_weights_of_another_kind_of_model_are_not_downloaded(hub, copy):
    edit(copy / "config.json", lambda config: config.update(model_type="whisper"))
    with pytest.raises(InputError, match="someone/tiny: its model_type"):
        Checkpoint.read("someone/tiny")
    assert hub == [["config.json"]]


@pytest.mark.parametrize("source", ["runs/typo", "copy/typo", "typo", "./a/b", "../b", "a/b/c", "a/best.ckpt", "a/b/"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, source):
    with pytest.raises(InputError, match=r"no such checkpoint or run$"):
        Checkpoint.read(source)
    assert hub == []


@pytest.mark.skipif(not os.environ.get("SEQTRAIN_TEST_PARAKEET"), reason="set SEQTRAIN_TEST_PARAKEET=1: 2.5 GB")
def test_the_real_model_agrees_with_transformers(test_data, device):
    spelled, read = read_corpus(str(test_data / "an4/dev.jsonl")), read_corpus(str(test_data / "librispeech"))
    recognizer, oracle = seqtrain.load(REAL, device=device), Oracle(REAL)
    utterances = [*spelled[10:12], *sorted(read, key=lambda utterance: utterance.duration)[:3]]
    assert_agrees(recognizer, oracle, [utterance.read(16000) for utterance in utterances], device)
    texts = [item.text for item in spelled + read] + (test_data / "multi30k/val.de").read_text().splitlines()
    texts = [text for text in texts if not any(map(str.isdigit, text))]  # after one, theirs starts a new word
    expected = oracle.processor.tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert [recognizer.tokenizer.encode(text) for text in texts] == expected
