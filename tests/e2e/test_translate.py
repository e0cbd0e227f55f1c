import io
import json
import re
import select
import subprocess
import sys

import pytest

import seqtrain
from seqtrain.data.parallel_text import read_pairs

PAIRS = read_pairs("demo:test", None, None)[:30]


def metrics(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("text") / "numbers"
    for language, side in zip(("de", "en"), zip(*PAIRS, strict=True), strict=True):
        prefix.with_suffix(f".{language}").write_text("".join(f"{line}\n" for line in side), "utf-8")
    return prefix


@pytest.fixture(scope="module")
def train(command, corpus):
    data = ["data.train=demo:val", f"data.val={corpus}", "data.test=null", "data.source=de", "data.target=en"]
    small = ["experiment=translate_demo", "data.batch_tokens=256", "model.encoder_layers=1", "trainer.max_steps=3"]
    return lambda run_dir, *overrides: command("train", f"run_dir={run_dir}", *data, *small, *overrides)


@pytest.fixture(scope="module")
def trained_run(train, tmp_path_factory):
    train(run_dir := tmp_path_factory.mktemp("run"), "trainer.max_steps=300", "trainer.val_check_interval=75")
    return run_dir


@pytest.fixture(scope="module")
def translations(trained_run):
    return [json.loads(line) for line in (trained_run / "val_translations.jsonl").read_text("utf-8").splitlines()]


def test_the_model_translates_before_it_has_read_everything(trained_run, translations):
    scores = metrics(trained_run)
    assert set(scores) == {f"val/{name}" for name in ("bleu", "chrf", "al", "laal", "dal", "ap", "loss")}
    assert scores["val/bleu"] > 80
    assert scores["val/al"] < 4
    assert [(entry["source"], entry["reference"]) for entry in translations] == PAIRS


def test_evaluate_repeats_the_scores_and_draws_a_path(command, trained_run, corpus, tmp_path):
    command("evaluate", f"checkpoint={trained_run}", f"data.test={corpus}", f"run_dir={tmp_path}", "plot=30")
    expected = {
        name.replace("val", "test"): value for name, value in metrics(trained_run).items() if "loss" not in name
    }
    assert metrics(tmp_path) == expected
    assert (tmp_path / "test_path_30.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_sweep_of_thresholds_can_be_drawn(command, trained_run, corpus, tmp_path, pytestconfig):
    settings = [f"checkpoint={trained_run}", f"data.test={corpus}", f"run_dir={tmp_path}", "data.workers=0"]
    command("evaluate", *settings, "--multirun", "decoding.threshold=0.001,0.999")
    low, high = (metrics(tmp_path / job)["test/al"] for job in "01")
    assert low < high
    script = pytestconfig.rootpath / "scripts" / "plot_bleu_against_lag.py"
    arguments = [sys.executable, script, tmp_path, "--output", tmp_path / "curve.svg"]
    points = [line.split("\t")[:2] for line in subprocess.check_output(arguments, text=True).splitlines()[1:]]
    assert points == [["lookback", f"{low:.2f}"], ["lookback", f"{high:.2f}"]]
    assert (tmp_path / "curve.svg").exists()


def test_files_standard_input_and_python_agree(command, trained_run, translations, tmp_path, monkeypatch, capsys):
    sources, expected = ([entry[key] for entry in translations[:5]] for key in ("source", "translation"))
    text = "\r\n".join(["\ufeff", *sources]).encode()
    (tmp_path / "a, b.txt").write_bytes(text)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    for settings in ([f"input={tmp_path}/a, b.txt"], []):
        command("predict", f"checkpoint={trained_run}", *settings)
        assert capsys.readouterr().out.split("\n") == ["", *expected, ""]
    assert seqtrain.load(trained_run).translate(sources) == expected
    assert seqtrain.load(trained_run).translate("\n".join(sources)) == "\n".join(expected)


@pytest.mark.slow
def test_predict_writes_while_its_input_is_still_open(trained_run, translations):
    entry = next(entry for entry in translations if entry["delays"][0] < len(entry["source"].split()))
    words, read = entry["source"].split(), entry["delays"][0]
    arguments = [sys.executable, "-m", "seqtrain", "predict", f"checkpoint={trained_run}", "device=cpu"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(f"{' '.join(words[:read])} ".encode())
        assert select.select([process.stdout], [], [], 120)[0]
        first = process.stdout.read(1)
        rest, _ = process.communicate(" ".join(words[read:]).encode())
    assert (first + rest).decode() == entry["translation"] + "\n"


@pytest.mark.parametrize("kind", ["offline", "wait_k", "hard", "chunkwise"])
@pytest.mark.slow
def test_each_policy_trains(train, tmp_path, kind, device):
    train(tmp_path, f"model.policy.kind={kind}", "trainer.max_steps=20", f"trainer.accelerator={device.type}")
    assert metrics(tmp_path)["val/loss"] < 5
    assert seqtrain.load(tmp_path, beam_size=3 if kind == "offline" else 1).translate(PAIRS[0].source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict decoding.beam_size=4", "needs an offline model"),
        ("evaluate data.test=demo:val data.source=en data.target=de", "from de to en, not the other way"),
        ("predict input=nowhere.txt", "nowhere.txt"),
        ("evaluate data.test=demo:val data.batch_seconds=5", "data.batch_seconds is not a setting"),
        ("evaluate data.test=demo:val plot=501", "from 1 to 500"),
    ],
)
def test_a_mistake_gets_a_message(command, trained_run, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        command(*arguments.split(), f"checkpoint={trained_run}")


@pytest.mark.parametrize(
    ("setting", "message"), [("model=conformer_tiny", "names a transducer"), ("model.policy.k=5", "policy.kind=wait_k")]
)
def test_a_setting_for_another_kind_of_model_is_refused(command, tmp_path, setting, message):
    with pytest.raises(SystemExit, match=message):
        command("train", "experiment=translate", "data.train=demo:val", "data.val=null", f"run_dir={tmp_path}", setting)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["dal_weight", "mean_weight"])
def test_a_heavier_latency_loss_lowers_the_lag(train, tmp_path, loss):
    for weight in ("0.0", "1.0"):
        weights = {"mean_weight": 0, loss: weight}
        train(tmp_path / weight, "trainer.max_steps=200", *(f"model.latency.{k}={v}" for k, v in weights.items()))
    assert metrics(tmp_path / "1.0")["val/al"] < metrics(tmp_path / "0.0")["val/al"] - 2


@pytest.mark.slow
def test_the_demo_waits_only_where_it_must(tmp_path, monkeypatch, capsys, pytestconfig):
    arguments = [sys.executable, "-m", "seqtrain", "train", "experiment=translate_demo"]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    scores = metrics(tmp_path / "runs" / "translate_demo")
    assert scores["test/bleu"] > 99
    assert scores["test/al"] < 3
    assert "seqtrain predict checkpoint=runs/translate_demo" in result.stdout

    monkeypatch.chdir(tmp_path)
    page = (pytestconfig.rootpath / "docs" / "translation.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out.startswith("Otto paints forty three blue boats.\n")
