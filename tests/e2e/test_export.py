import json
import os
import re
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import soundfile
import torch

import seqtrain
from scripts import score_onnx
from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.training import export
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.tasks import new_task
from tests.e2e.mock_hub import mock_hub
from tests.training.test_configs import settings

EXPERIMENTS = {
    "speech": ["experiment=asr_demo", "data.train=demo:val"],
    "translation": ["experiment=translate_demo", "data.train=demo:val"],
    "bytes": ["experiment=lm_demo", "tokenizer.kind=bytes", "model.layers=1"],
}
FILES = {"config.json", "model.safetensors", "tokenizer.model"}
ONNX_FILES = {"encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt", "sherpa-onnx.json"}


def names_in(folder):
    return {file.name for file in folder.iterdir()}


def save_untrained(kind, path, *overrides):
    cache = [f"data.cache_dir={path.parent / 'tokens'}"] * (kind == "bytes")
    task = new_task(settings(*EXPERIMENTS[kind], *cache, *overrides))
    torch.save(Checkpoint(task.config, task.tokenizer.state(), task.model.state_dict(), 7).entries(), path)
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_untrained("speech", tmp_path_factory.mktemp("source") / "model.ckpt")


@pytest.mark.parametrize("kind", EXPERIMENTS)
def test_a_folder_holds_all_that_its_checkpoint_did(command, tmp_path, kind):
    path, output = save_untrained(kind, tmp_path / "model.ckpt"), tmp_path / "new" / "modèle, 1"
    command("export", f"checkpoint={path}", f"output={output}", *["onnx=false"] * (kind == "speech"))
    assert names_in(output) == FILES
    assert len({file.stat().st_mode for file in output.iterdir()}) == 1
    before, after = Checkpoint.read(path), Checkpoint.read(output)
    assert (after.config, after.tokenizer, after.step) == (before.config, before.tokenizer, 7)
    torch.testing.assert_close(seqtrain.load(output, device="cpu").model.state_dict(), before.weights, rtol=0, atol=0)


@pytest.mark.parametrize("kind", EXPERIMENTS)
def test_a_folder_on_the_hub_serves_as_a_checkpoint(command, tmp_path, monkeypatch, kind):
    def snapshot_download(name, allow_patterns):
        assert name == "someone/model"
        unwanted = names_in(tmp_path / "upload") - set(allow_patterns)
        return shutil.copytree(tmp_path / "upload", tmp_path / "cache", ignore=lambda *_: unwanted, dirs_exist_ok=True)

    seqtrain.export(save_untrained(kind, tmp_path / "model.ckpt"), tmp_path / "upload", onnx=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    command("export", "checkpoint=someone/model", f"output={tmp_path / 'again'}", "onnx=false")
    for name in FILES:
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "upload" / name).read_bytes()


@pytest.mark.slow
def test_the_hubs_own_client_fetches_an_export_without_its_onnx(trained_run, manifest, tmp_path):
    seqtrain.export(trained_run, tmp_path / "upload", onnx=False)
    (tmp_path / "upload" / "encoder.onnx").write_bytes(b"large")
    with mock_hub("someone/model", tmp_path / "upload") as (endpoint, downloads):
        hub = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub
        arguments = [sys.executable, "-m", "seqtrain", "predict", "checkpoint=someone/model", f"input={manifest}"]
        printed = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert all(item.text in line for item, line in zip(read_corpus(str(manifest)), printed.splitlines(), strict=True))
    assert sorted(downloads) == sorted(FILES)


@pytest.fixture
def examples(pytestconfig, manifest, tmp_path, monkeypatch):
    """The docs' Python, to be run beside the recording that it reads."""
    monkeypatch.chdir(tmp_path)
    soundfile.write("recording.wav", read_corpus(str(manifest))[0].read(8000), 8000, "FLOAT")
    return re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/export.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
def test_sherpa_onnx_hears_what_we_do(command, trained_run, manifest, examples, tmp_path, monkeypatch, capsys):
    command("export", f"checkpoint={trained_run}", "output=models/demo")
    assert names_in(tmp_path / "models/demo") == FILES | ONNX_FILES
    exec(examples[1], {})
    assert capsys.readouterr().out.strip() == read_corpus(str(manifest))[0].text
    monkeypatch.setattr(sys, "argv", ["score_onnx.py", "models/demo", "demo:test"])
    score_onnx.main()
    figures = json.loads(capsys.readouterr().out)
    assert figures["sherpa_onnx/wer"] == figures["seqtrain/wer"] > 0
    assert (figures["utterances"], figures["different_transcripts"]) == (108, 0)
    sys.argv.append("--streaming")
    with pytest.raises(SystemExit, match=r"has no streaming_encoder\.onnx"):
        score_onnx.main()


@pytest.mark.slow
def test_the_docs_export_and_stream_from_python(memorize, manifest, examples, tmp_path, capsys):
    memorize(tmp_path / "runs/asr_demo", "model.streaming=true")
    capsys.readouterr()
    exec("\n".join(examples), {})
    assert names_in(tmp_path / "models/demo") == FILES | ONNX_FILES | {"streaming_encoder.onnx"}
    offline, *_, streamed = map(str.strip, capsys.readouterr().out.splitlines())
    assert offline == read_corpus(str(manifest))[0].text
    assert streamed.startswith(offline)  # this model has never heard the silence that follows
    figures = score_onnx.compare(tmp_path / "models/demo", str(manifest), "none", streaming=True)
    assert figures["sherpa_onnx/wer"] == figures["seqtrain/wer"] < 0.3


@pytest.mark.parametrize("setting", ["window_ms=20", "hop_ms=8", "low_freq=0", "high_freq=0", "preemphasis=0"])
def test_features_that_sherpa_onnx_cannot_compute_get_no_onnx(command, tmp_path, capsys, setting):
    path = save_untrained("speech", tmp_path / "model.ckpt", f"model.features.{setting}")
    reason = r"only with model\.features\.{}=\S+ \(this model has {}\)".format(*setting.split("="))
    with pytest.raises(InputError, match=reason):
        seqtrain.export(path, tmp_path / "model", onnx=True)
    command("export", f"checkpoint={path}", f"output={tmp_path / 'model'}")
    assert re.search(f"Leaving out the ONNX files.*{reason}", capsys.readouterr().err)
    assert names_in(tmp_path / "model") == FILES


@pytest.mark.parametrize(
    ("kind", "model", "options", "message"),
    [
        ("translation", [], {"onnx": True}, "only a transducer"),
        ("speech", [], {"onnx": "no"}, "true, false or null"),
        ("speech", [], {"labels_per_frame": 0}, "from 1 to 10"),
        ("speech", [], {"chunk_ms": 320}, "cannot stream"),
        ("speech", ["model.streaming=true"], {"chunk_ms": 320, "onnx": False}, "has none"),
        ("speech", ["model.streaming=true"], {"chunk_ms": 100}, "multiple of"),
        ("speech", ["model.streaming=true", "model.joint.durations=[0,1]"], {"chunk_ms": 320}, "token durations"),
    ],
)
def test_options_that_cannot_be_met_are_refused(tmp_path, kind, model, options, message):
    path = save_untrained(kind, tmp_path / "model.ckpt", *model)
    with pytest.raises(InputError, match=message):
        seqtrain.export(path, tmp_path / "model", **options)
    assert names_in(tmp_path) == {"model.ckpt"}


def test_nothing_is_overwritten(command, source, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for output in (tmp_path, tmp_path / "notes"):
        with pytest.raises(SystemExit, match="already exists"):
            command("export", f"checkpoint={source}", f"output={output}")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_failed_export_leaves_nothing(command, source, tmp_path, monkeypatch):
    def fill_the_disk(folder, entries):
        (folder / "config.json").touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(export, "write_folder", fill_the_disk)
    with pytest.raises(SystemExit, match="No space left"):
        command("export", f"checkpoint={source}", f"output={tmp_path / 'model'}")
    assert list(tmp_path.iterdir()) == []


def test_a_damaged_or_newer_folder_is_refused(command, source, tmp_path):
    seqtrain.export(source, tmp_path, onnx=False)
    for damage in (b"", b"not a model"):
        (tmp_path / "tokenizer.model").write_bytes(damage)
        with pytest.raises(InputError, match="tokenizer"):
            seqtrain.load(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"seqtrain_format": 99}))
    with pytest.raises(InputError, match="has format 99"):
        seqtrain.load(tmp_path)
