"""Random models, run by sherpa-onnx itself. A label's probability depends on the features and on all three networks."""

import logging

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional as F
from torchaudio.functional import melscale_fbanks

import seqtrain
from scripts.score_onnx import open_export, open_streaming_export, recognize
from seqtrain.data.audio import pad_audio
from seqtrain.data.text import canonical_text
from seqtrain.data.tokenizer import UNKNOWN, Tokenizer
from seqtrain.decoding.transducer_greedy import greedy_search
from seqtrain.models.transducer.features import KaldiFilterbank
from seqtrain.models.transducer.nemo_features import NemoFilterbank
from seqtrain.models.transducer.predictor import build_predictor
from seqtrain.training.loading import build_model
from seqtrain.training.sherpa.features import RefittedFeatures, unmet_settings
from seqtrain.training.sherpa.folder import write_sherpa
from seqtrain.training.sherpa.icefall import icefall_graphs
from tests.models.tiny import random_audio, tiny_transducer
from tests.models.tiny_parakeet import save_tiny_parakeet
from tests.training.test_configs import settings

TEXTS = ["zéro un 2", "三 四 five", "ça va, <b> 7", "one two three"] * 5


def lively(kind="char", *, layers=1, context=2, encoder=None, **options):
    tokenizer = Tokenizer.train(TEXTS, kind, 32)
    model = tiny_transducer(vocab_size=len(tokenizer), encoder={"layers": 1} | (encoder or {}), **options)
    dim = model.joint.output.in_features
    predictor = {"kind": options.get("predictor", "stateless"), "dim": 8, "layers": layers, "context": context}
    model.predictor = build_predictor(model.blank, **predictor)
    model.joint.predictor_projection = torch.nn.Linear(model.predictor.output_dim, dim)
    return enlivened(model), tokenizer


def enlivened(model):
    """Makes it emit none, one or several labels on a frame."""
    model.eval()
    model.features.fit_normalization([random_audio([model.sample_rate])])
    with torch.no_grad():
        for parameter in (model.joint.output.weight, model.joint.predictor_projection.weight):
            parameter *= 4
        model.joint.output.bias[UNKNOWN] += 1
        for name, tensor in model.encoder.state_dict().items():
            if name.endswith(("_bias", "running_mean")):
                tensor.normal_()
        encoded = model.joint.encoder_projection(model.encode(*pad_audio(clips_of(model, [2.0])))[0])
        logits, _ = model.joint(encoded, model.predict(torch.randint(model.blank, encoded.shape[:2]))[0])
        model.joint.output.bias[model.blank] += (logits[..., :-1].amax(dim=-1) - logits[..., -1]).quantile(0.4)
        encoded = model.encode(*pad_audio(clips_of(model)))
        while sum(map(len, greedy_search(model, *encoded, 1))) < 30:  # the empty history may never leave the blank
            model.joint.output.bias[model.blank] -= 0.1
    return model


def clips_of(model, seconds=(1.3, 0.012, 0.04, 2.51, 0.7)):
    audio, lengths = random_audio([int(length * model.sample_rate) for length in seconds])
    return [row[:length].numpy() for row, length in zip(audio, lengths, strict=True)]


@torch.no_grad()
def our_paths(model, tokenizer, encoded, frame_counts, max_symbols):
    """Each item's text, and each label's frame and log probability."""
    paths = []
    for frames, path in zip(encoded, greedy_search(model, encoded, frame_counts, max_symbols), strict=True):
        labels, places = [emission.label for emission in path], [emission.frame for emission in path]
        predicted, _ = model.predict(torch.tensor([[model.blank, *labels]]))
        logits, _ = model.joint(model.joint.encoder_projection(frames[places]), predicted[0, :-1])
        paths.append((tokenizer.decode(labels), places, logits.log_softmax(dim=-1)[range(len(labels)), labels]))
    assert sum(len(places) for _, places, _ in paths) > 10
    return paths


def assert_same_paths(results, paths, seconds_per_step, copies=1):
    for result, (text, frames, log_probabilities) in zip(results, paths, strict=True):
        assert canonical_text(result.text) == text
        assert [round(time / seconds_per_step) // copies for time in result.timestamps] == frames
        found = result.ys_log_probs if hasattr(result, "ys_log_probs") else result.ys_probs
        np.testing.assert_allclose(found, log_probabilities, atol=1e-3)


def given_to_nemo(features, clips):
    """The log energies that sherpa-onnx computes for NeMo's models, and their lengths."""
    rate, kaldi = features.features.sample_rate, KaldiFilterbank(features.features.sample_rate)
    audio, lengths = pad_audio(clips)
    frames = kaldi._cut_frames(audio, lengths)
    frames = (frames - 0.97 * F.pad(frames[..., :-1], (1, 0), mode="replicate")) * kaldi.window
    power = torch.fft.rfft(frames, kaldi.fft_size).abs().square()
    filters = melscale_fbanks(power.shape[2], 0, rate / 2 - 400, features.input_bins, rate, "slaney", "slaney")
    assert filters.amax(dim=0).all()
    return (power @ filters).clamp(min=2**-23).log(), kaldi.log_mel(audio, lengths)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "copies", "options"),
    [
        ("bpe", 10, {"context": 3, "encoder": {"subsampling": 8}, "features": {"sample_rate": 22050, "mel_bins": 33}}),
        ("char", 10, {"predictor": "lstm", "layers": 2, "encoder": {"attention_window": 2, "bias": False}}),
        ("word", 1, {"context": 1, "encoder": {"conv_norm": "layer"}, "joint": {"activation": "relu"}}),
    ],
)
def test_an_rnnt_takes_our_greedy_path(tmp_path, kind, copies, options):
    model, tokenizer = lively(kind, **options)
    write_sherpa(tmp_path, model, tokenizer, copies)
    clips, recognizer = clips_of(model), open_export(tmp_path)
    paths = our_paths(model, tokenizer, *model.encode(*pad_audio(clips)), copies)
    assert copies == 1 or any(len(set(frames)) < len(frames) for _, frames, _ in paths)
    assert_same_paths(recognize(recognizer, clips), paths, 0.04, copies)
    assert_same_paths([recognize(recognizer, [clip])[0] for clip in clips], paths, 0.04, copies)
    assert not any(b"seqtrain" in file.read_bytes() for file in tmp_path.iterdir())  # no path of this machine


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chunk_ms", "encoder"), [(160, {"layers": 2}), (80, {"subsampling": 8, "attention_window": 2})]
)
def test_streams_that_begin_at_different_times_take_our_path(tmp_path, chunk_ms, encoder):
    model, tokenizer = lively(streaming=True, chunks={"sizes_ms": [160], "left_context_ms": 240}, encoder=encoder)
    write_sherpa(tmp_path, model, tokenizer, 10, model.chunks.frames(chunk_ms))
    assert_streams_take_our_path(tmp_path, model, tokenizer, chunk_ms)
    assert_whole_clips_take_our_path(tmp_path, model, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["asr_an4", "asr_an4_streaming"])
def test_the_an4_recipes_take_our_path(tmp_path, experiment):
    config, tokenizer = settings(f"experiment={experiment}")["model"], Tokenizer.train(TEXTS, "char", 0)
    torch.manual_seed(0)
    model = enlivened(build_model(config, len(tokenizer)))
    assert not unmet_settings(config["features"], model.sample_rate)
    write_sherpa(tmp_path, model, tokenizer, 10, model.chunks and model.chunks.frames(160))
    assert_whole_clips_take_our_path(tmp_path, model, tokenizer)
    if model.chunks:
        assert_streams_take_our_path(tmp_path, model, tokenizer, 160)


def assert_whole_clips_take_our_path(folder, model, tokenizer):
    clips = clips_of(model)
    paths = our_paths(model, tokenizer, *model.encode(*pad_audio(clips)), 10)
    assert_same_paths(recognize(open_export(folder), clips), paths, 0.04, 10)


def assert_streams_take_our_path(folder, model, tokenizer, chunk_ms):
    clips, rate = clips_of(model, (1.62, 2.58)), model.sample_rate  # whole chunks, and too little for another
    recognizer = open_streaming_export(folder, temperature_scale=1.0)
    streams = [recognizer.create_stream() for _ in clips]
    for start in range(-rate, len(clips[1]), 800):
        for stream, clip, place in zip(streams, clips, (start + rate, start), strict=True):
            if 0 <= place < len(clip):
                stream.accept_waveform(rate, clip[place : place + 800])
        while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
            recognizer.decode_streams(ready)
    encoded, frame_counts = model.encode(*pad_audio(clips), chunk_ms)
    paths = our_paths(model, tokenizer, encoded, frame_counts - 1, 10)
    assert_same_paths(map(recognizer.get_result_all, streams), paths, 0.04, 10)


@pytest.mark.slow
def test_an_lstm_reads_histories_of_any_length(tmp_path):
    model, _ = lively(predictor="lstm", layers=2)
    graph = icefall_graphs(model, 1).decoder
    graph.save(tmp_path / "decoder.onnx")
    width = graph.metadata["context_size"]
    transcripts = [torch.randint(model.blank, (length,)) for length in (0, 1, 7, width - 1, width, width + 50)]
    histories = torch.stack([F.pad(F.pad(labels + 1, (1, 0)), (width, 0), value=-1)[-width:] for labels in transcripts])
    expected = torch.stack([model.predict(F.pad(x, (1, 0), value=model.blank)[None])[0][0, -1] for x in transcripts])
    session = onnxruntime.InferenceSession(tmp_path / "decoder.onnx")
    for rows in (slice(None), slice(1), slice(3)):
        (found,) = session.run(None, {"y": histories[rows].numpy()})
        np.testing.assert_allclose(found, expected[rows].detach(), atol=1e-5)


def assert_decodes_the_estimate(folder, model, tokenizer):
    clips, features = clips_of(model), RefittedFeatures(model.features)
    log_energies, lengths = given_to_nemo(features, clips)
    encoded = model.encoder(features(log_energies, lengths), lengths)
    paths = our_paths(model, tokenizer, *encoded, 5 if model.joint.durations else 10)
    assert_same_paths(recognize(open_export(folder), clips), paths, model.frame_seconds)


@pytest.mark.slow
def test_durations_with_gaps_and_a_stateless_predictor(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("seqtrain"), "propagate", True)
    model, tokenizer = lively("unigram", context=3, joint={"durations": [0, 1, 3, 4]})
    write_sherpa(tmp_path, model, tokenizer, 10)
    assert "can only estimate" in caplog.text
    assert_decodes_the_estimate(tmp_path, model, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("tdt", [True, False])
def test_parakeet(tmp_path, tdt):
    seqtrain.export(save_tiny_parakeet(tmp_path / "source", tdt=tdt), tmp_path / "export")
    ours = seqtrain.load(tmp_path / "export", device="cpu")
    assert_decodes_the_estimate(tmp_path / "export", ours.model, ours.tokenizer)


@pytest.mark.parametrize(("rate", "bins"), [(8000, 40), (16000, 80), (16000, 128), (44100, 64)])
def test_the_estimate_is_close_to_kaldis_features(rate, bins):
    kaldi = KaldiFilterbank(rate, bins)
    features, clips = RefittedFeatures(kaldi), [*clips_of(kaldi, [1.0]), np.zeros(rate, np.float32)]
    noise, silence = (features(*given_to_nemo(features, clips)) - kaldi(*pad_audio(clips))[0]).abs()
    assert noise.median() < 0.05
    assert silence.max() == 0


@pytest.mark.parametrize("bins", [80, 128])
def test_the_estimate_is_close_to_nemos_features(bins):
    nemo = NemoFilterbank(mel_bins=bins)
    features, (clip,) = RefittedFeatures(nemo), clips_of(nemo, [2.0])
    estimate = features(*given_to_nemo(features, [clip]))
    later = np.roll(clip, -nemo.hop // 2)  # sherpa-onnx's frames lie half a hop after ours
    errors = (estimate - nemo(*pad_audio([later]))[0]).abs()
    assert errors.median() < 0.05
    unheard = nemo.mel_weights[round(7600 / 16000 * nemo.fft_size) :].any(dim=0)
    assert errors[..., ~unheard].mean(dim=1).max() < 0.2
    assert errors[..., unheard].mean(dim=1).max() < 0.4  # half the error of guessing the mean


def test_settings_that_mean_the_same_are_met():
    assert unmet_settings({"high_freq": 7600, "window_ms": 25.0}, 16000) == []
    assert unmet_settings({"high_freq": 7600}, 22050) == ["model.features.high_freq=10625 (this model has 7600)"]
