import csv
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf

import seqtrain
import seqtrain.data.module
import seqtrain.training.throughput
from seqtrain.data.corpus import read_corpus
from seqtrain.data.speech_dataset import SpeechDataset
from seqtrain.training.checkpoint import Checkpoint


def metrics(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


def last_checkpoint(run_dir):
    return torch.load(run_dir / "checkpoints" / "last.ckpt", weights_only=True)


def test_a_run_learns_and_leaves_its_files(trained_run):
    assert metrics(trained_run)["val/wer"] == metrics(trained_run)["test/wer"] == 0
    assert list(trained_run.glob("tensorboard/*/events.*"))
    with (trained_run / "csv" / "version_0" / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    losses = [float(row["train/loss"]) for row in rows if row["train/loss"]]
    assert len(losses) == 3
    assert losses[-1] < losses[0] / 2

    last = last_checkpoint(trained_run)
    assert last["config"] == OmegaConf.to_container(OmegaConf.load(trained_run / "config.yaml"))
    assert last["optimizer_states"]
    assert not torch.equal(last["weights"]["joint.output.weight"], last["state_dict"]["model.joint.output.weight"])
    best = Checkpoint.read(trained_run)
    assert best.step == 150, "the final weights are validated, although the interval is 100"
    torch.testing.assert_close(best.weights, last["weights"], atol=0, rtol=0)


def test_tdt_learns_in_bfloat16(memorize, tmp_path, device):
    tdt = ["model.joint.durations=[0,1,2,3]", "model.joint.sigma=0.02"]
    memorize(tmp_path, *tdt, f"trainer.accelerator={device.type}", "trainer.precision=bf16-mixed")
    assert metrics(tmp_path)["test/wer"] == 0
    assert seqtrain.load(tmp_path).model.joint.durations == (0, 1, 2, 3)


def test_the_seed_decides_the_weights(train, tmp_path):
    for name, overrides in {"a": [], "same": ["trainer.val_check_interval=1"], "other": ["seed=1"]}.items():
        train(tmp_path / name, "data.test=null", "logger=[]", *overrides)
    a, same, other = (last_checkpoint(tmp_path / name)["weights"] for name in ("a", "same", "other"))
    torch.testing.assert_close(a, same, atol=0, rtol=0)
    assert not torch.equal(a["joint.output.weight"], other["joint.output.weight"])
    assert {name.split("/")[0] for name in metrics(tmp_path / "a")} == {"val"}


def test_epochs_accumulation_and_workers_without_held_out_data(train, tmp_path):
    limits = ["trainer.max_steps=-1", "trainer.max_epochs=2", "trainer.accumulate_grad_batches=4"]
    train(tmp_path, *limits, "data.batch_seconds=0.1", "data.workers=1", "data.val=null", "data.test=null")
    assert Checkpoint.read(tmp_path).step == 4
    assert metrics(tmp_path) == {}


def test_a_sweep_gives_each_job_a_folder(train, tmp_path):
    train(tmp_path, "seed=4,5", "data.val=null", "data.test=null", "--multirun")
    assert [Checkpoint.read(tmp_path / job).config["seed"] for job in "01"] == [4, 5]


@pytest.mark.parametrize("flag_first", [True, False])
@pytest.mark.slow
def test_a_sweep_needs_no_run_dir(command, tmp_path, monkeypatch, flag_first):
    monkeypatch.chdir(tmp_path)
    settings = ["seed=4,5", "trainer.max_steps=1", "data.val=null", "data.test=null"]
    command("train", *(["--multirun", *settings] if flag_first else [*settings, "--multirun"]))
    assert sorted(path.name for path in tmp_path.glob("runs/*/*")) == ["0", "1"]


@pytest.mark.parametrize(
    ("experiment", "message"), [([], "add experiment=asr"), (["experiment=asr"], r"add data\.val=")]
)
def test_a_forgotten_setting_is_named(command, manifest, tmp_path, experiment, message):
    with pytest.raises(SystemExit, match=message):
        command("train", *experiment, f"data.train={manifest}", f"run_dir={tmp_path}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=nowhere.jsonl", "nowhere.jsonl: no such file"),
        ("data.train=null", "data.train is empty"),
        ("data.speeds=[9]", "speeds must be"),
        ("model.encoder.heads=5", "model settings: .*heads"),
        ("model.joint.durations=[2,1]", "durations must rise"),
        ("+model.encoder.depth=5", "model settings: .*depth"),
        ("optim.lr=fast", "optim.lr must be a number"),
        ("data.workers=1.5", "data.workers must be a whole number"),
        ("tokenizer.kind=bytes", "kind must be one of"),
        ("trainer.max_stepz=5", "trainer settings: .*max_stepz"),
        ("trainer.max_steps=-1", "needs an end"),
        ("trainer.strategy=fsdp", "auto or ddp"),
        ("trainer.sync_batchnorm=true", "cannot be set"),
        ("checkpoints.every_minutes=0", "must be positive"),
        ("max_skipped_steps=0", "at least 1"),
        ("cuda_graphs=no", "cuda_graphs must be true or false, not 'no'"),
        ("data.download=off", "data.download must be true or false"),
        ("model.encoder.bias=no", "model.encoder.bias must be true or false"),
        ("model.encoder.layers=true", "model.encoder.layers must be a whole number"),
        ("model.encoder.attention_window=1.5", "attention_window must be a whole number or null"),
        ("model.encoder.layers=0", "layers must be a whole number of at least 1"),
        ("model.encoder.attention_dropout=1.5", "attention_dropout must be at least 0 and under 1"),
        ("model.joint.dim=0", "dim must be a whole number of at least 1"),
        ("model.predictor.dim=0", "dim must be a whole number of at least 1"),
        ("model.encoder=null", "model.encoder must be a group of settings"),
        ("tokenizer=bpe", "tokenizer must be a group of settings"),
        ("data.seed=-1", "seed cannot be negative"),
        ("trainer.max_epochs=1.5", "trainer.max_epochs must be a whole number"),
        ("trainer.accumulate_grad_batches=0", "accumulate_grad_batches must be at least 1"),
        ("trainer.max_epochs=0", "nothing to train"),
        ("trainer.max_time=5", "DD:HH:MM:SS"),
        ("trainer.overfit_batches=1", "cannot be set"),
        ("trainer.check_val_every_n_epoch=1", "add trainer.val_check_interval=null"),
        ("logger=null", r"csv, tensorboard; logger=\[\] is none"),
        ("model=[3]", "model takes the name of a file of settings: conformer_large"),
        ("=3", "without spaces around the ="),
        ("optim.betas=[0.9", r"cannot read 'optim.betas=\[0.9'"),
        ("~max_skipped_steps", "'max_skipped_steps' is needed"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(train, tmp_path, override, message):
    with pytest.raises(SystemExit, match=f"^seqtrain: error: .*{message}"):
        train(tmp_path, override)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("interval", ["null", "1", "0.5", "00:00:10:00"])
def test_validation_can_follow_epochs_or_the_clock(train, tmp_path, interval):
    train(tmp_path, "trainer.check_val_every_n_epoch=1", f"trainer.val_check_interval={interval}")
    assert "val/wer" in metrics(tmp_path)


@pytest.mark.parametrize("least", ["trainer.min_steps=10", "trainer.min_epochs=10"])
def test_the_final_weights_are_validated_though_a_minimum_is_unmet(train, tmp_path, least):
    train(tmp_path, least, "trainer.val_check_interval=2", "checkpoints.keep_best=2")
    assert {Checkpoint.read(path).step for path in tmp_path.glob("checkpoints/best*.ckpt")} == {2, 3}


def test_a_share_of_less_than_a_batch_gets_a_message(train, tmp_path):
    with pytest.raises(SystemExit, match=r"^seqtrain: error: in the trainer settings: .*limit_val_batches"):
        train(tmp_path, "trainer.limit_val_batches=0.01")


def test_missing_data_is_asked_for(command):
    with pytest.raises(SystemExit, match=r"add data.train=\.\.\."):
        command("train", "experiment=asr")


@pytest.mark.slow
def test_the_demo_recognizes_unheard_voices(tmp_path):
    result = subprocess.run([sys.executable, "-m", "seqtrain", "train"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert metrics(tmp_path / "runs" / "asr_demo")["test/wer"] < 0.05
    assert "100%" in result.stderr
    assert "seqtrain predict checkpoint=runs/asr_demo input=demo:test" in result.stdout


def test_the_log_has_throughput_padding_waiting_and_memory(train, tmp_path, monkeypatch):
    clock, read = [0.0], SpeechDataset.__getitem__

    def slow_read(self, plan):
        clock[0] += 2
        return read(self, plan)

    monkeypatch.setattr(SpeechDataset, "__getitem__", slow_read)
    for module in (seqtrain.data.module, seqtrain.training.throughput):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    one_batch = ["data.speeds=[1]", "data.buckets=1", "data.pad_seconds=10", "data.repeat=3", "data.batch_size=8"]
    train(tmp_path, *one_batch, "trainer.log_every_n_steps=1", "trainer.val_check_interval=1", "logger=csv")
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        rows = [row for row in csv.DictReader(file) if row["speed/padding_share"]]
    seconds = sum(utterance.duration for utterance in read_corpus("demo:train")[:8])
    assert len(rows) == 3
    for row in rows[1:]:
        assert float(row["speed/audio_seconds_per_second"]) == pytest.approx(seconds / 2, rel=1e-3)
        assert float(row["speed/padding_share"]) == pytest.approx(1 - seconds / 80, rel=1e-3)
        assert float(row["speed/data_wait_share"]) == 1
        assert float(row["speed/peak_memory_mib"]) > 100
