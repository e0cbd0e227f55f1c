import io
import json
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import seqtrain
from seqtrain.data.corpus import read_corpus


@pytest.fixture(scope="module")
def streaming_run(memorize, trained_run, tmp_path_factory):
    """The offline model, fine-tuned to stream."""
    run_dir = tmp_path_factory.mktemp("streaming")
    recipe = ["finetune=streaming", f"checkpoint={trained_run}", "model.chunks.sizes_ms=[160,640]"]
    memorize(run_dir, *recipe, "trainer.max_steps=60")
    return run_dir


def raw_audio(utterance, sample_rate):
    return (utterance.read(sample_rate) * 32767).astype("<i2").tobytes()


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_evaluate_reports_errors_and_delay_by_chunk_size(command, streaming_run, manifest, tmp_path):
    def evaluate(name, *settings):
        command(
            "evaluate",
            f"checkpoint={streaming_run}",
            f"data.test={manifest}",
            f"run_dir={tmp_path / name}",
            "data.workers=0",
            *settings,
        )
        return json.loads((tmp_path / name / "metrics.json").read_text())

    metrics = evaluate("all")
    assert max(metrics[f"test/{name}"] for name in ("wer", "wer_160ms", "wer_640ms")) < 0.3
    assert metrics["test/delay_160ms"] < metrics["test/delay_640ms"] <= metrics["test/delay_p90_640ms"]
    metrics = evaluate("one", "decoding.chunk_ms=40")
    assert {name.rpartition("_")[2] for name in metrics if name.endswith("ms")} == {"40ms"}
    assert metrics["test/wer"] == metrics["test/wer_40ms"]


@pytest.mark.parametrize(("sample_rate", "settings"), [(8000, []), (44100, ["input=-", "sample_rate=44100"])])
def test_predict_transcribes_raw_audio(command, streaming_run, manifest, monkeypatch, capsys, sample_rate, settings):
    data = raw_audio(max(read_corpus(manifest), key=lambda item: item.duration), sample_rate)
    pipe(monkeypatch, data)
    command("predict", f"checkpoint={streaming_run}", "decoding.chunk_ms=640", *settings)
    samples = np.frombuffer(data, "<i2") / 32768
    expected = seqtrain.load(streaming_run, chunk_ms=640).transcribe(samples, sample_rate=sample_rate)
    assert len(expected.split()) > 2
    assert capsys.readouterr().out == expected + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("interrupted", [False, True])
def test_words_are_printed_while_the_pipe_is_open(streaming_run, manifest, interrupted, request):
    utterance = max(read_corpus(manifest), key=lambda item: item.duration)
    arguments = [sys.executable, "-m", "seqtrain", "predict", f"checkpoint={streaming_run}"]
    first_word = utterance.text.split()[0].encode()
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        request.addfinalizer(watchdog.cancel)
        process.stdin.write(raw_audio(utterance, 8000))
        process.stdin.flush()
        assert process.stdout.read(len(first_word)) == first_word
        if interrupted:
            process.send_signal(signal.SIGINT)
            process.wait()
        assert process.communicate()[0].endswith(b"\n")
    assert process.returncode == 130 * interrupted


@pytest.mark.parametrize("settings", [[], ["input=-"]])
def test_an_offline_model_refuses_standard_input(command, trained_run, monkeypatch, settings):
    pipe(monkeypatch, bytes(100))
    with pytest.raises(SystemExit, match=r"cannot stream.*finetune=streaming"):
        command("predict", f"checkpoint={trained_run}", *settings)
