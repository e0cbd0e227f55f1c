"""Running a command again, after each way in which a run can end."""

import os
import random
import shutil
import signal
import time

import pytest
import torch

from seqtrain.training.checkpoint import Checkpoint
from tests.e2e.tiny_runs import SCRIPTED, assert_same_run, metrics, read, start, succeed, tiny_settings

STEPS = ["trainer.max_steps=8", "trainer.val_check_interval=3", SCRIPTED]


def signal_at(step, number=signal.SIGTERM):
    return f"if step == {step}: os.kill(os.getpid(), {int(number)})"


def stop(command, hook, step, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(hook, signal_at(step))
        with pytest.raises(SystemExit) as stopped:
            command("train", *arguments)
    assert stopped.value.code == 128 + signal.SIGTERM


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def speech(manifest):
    return [*tiny_settings("speech", manifest), *STEPS]


@pytest.fixture(scope="module")
def finished(command, speech, tmp_path_factory):
    command("train", *speech, f"run_dir={(run_dir := tmp_path_factory.mktemp('whole'))}")
    return run_dir


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("speech", []),
        ("language", []),
        pytest.param("translation", [], marks=pytest.mark.slow),
        pytest.param("speech", ["data.workers=2", "trainer.accumulate_grad_batches=2"], marks=pytest.mark.slow),
        pytest.param(
            "language",
            ["trainer.max_steps=-1", "trainer.max_epochs=2", "trainer.check_val_every_n_epoch=1"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_stopped_after_every_step_ends_as_an_uninterrupted_one(command, manifest, tmp_path, kind, extra):
    settings = [*tiny_settings(kind, manifest), *STEPS, *extra]
    command("train", *settings, f"run_dir={tmp_path / 'whole'}")
    assert read(tmp_path / "whole")["training"]["position"]["epoch"] > 0
    settings.append(f"run_dir={(run_dir := tmp_path / 'stopped')}")
    for step in range(steps := read(tmp_path / "whole")["step"]):
        stop(command, "BEFORE_UPDATE", step, *settings)
        assert read(run_dir)["step"] == step + 1
    stop(command, "IN_VALIDATION", steps, *settings)
    assert not (run_dir / "metrics.json").exists()
    command("train", *settings)
    assert_same_run(run_dir, tmp_path / "whole")


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("speech", ["finetune=domain", "finetune.freeze=[encoder]", "finetune.unfreeze_after=3"]),
        ("language", ["finetune=prune", "finetune.prune={density:0.125,block_size:16,every_n_steps:1}"]),
    ],
)
@pytest.mark.slow
def test_fine_tuning_resumes(command, manifest, tmp_path, kind, recipe):
    settings = [*tiny_settings(kind, manifest), *STEPS]
    command("train", *settings, "trainer.max_steps=1", f"run_dir={tmp_path / 'source'}")
    settings += [*recipe, f"checkpoint={tmp_path / 'source'}"]
    command("train", *settings, f"run_dir={tmp_path / 'whole'}")
    for step in (1, 4, 7):
        stop(command, "BEFORE_UPDATE", step, *settings, f"run_dir={tmp_path / 'stopped'}")
    command("train", *settings, f"run_dir={tmp_path / 'stopped'}")
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_a_finished_run_says_so_and_changes_nothing(command, speech, finished, capsys):
    before = listing(finished)
    command("train", *speech, f"run_dir={finished}", "data.workers=3", "logger=csv")
    printed = capsys.readouterr()
    assert "is finished" in printed.err
    assert "val/wer" in printed.out
    assert listing(finished) == before


def test_changed_settings_are_named_and_refused(command, speech, finished):
    before = listing(finished)
    with pytest.raises(SystemExit, match=r"(?s)seed was 0, and is 1\n.*optim.lr was 0.003, and is 0.1\n.*run_dir="):
        command("train", *speech, f"run_dir={finished}", "optim.lr=0.1", "seed=1", "trainer.max_steps=20")
    with pytest.raises(SystemExit, match=r"trainer.limit_val_batches was not set"):
        command("train", *speech, f"run_dir={finished}", "trainer.limit_val_batches=1")
    with pytest.raises(SystemExit, match="past the new limit"):
        command("train", *speech, f"run_dir={finished}", "trainer.max_steps=2")
    assert listing(finished) == before


def test_a_moved_run_trains_on_and_keeps_its_earlier_records(command, speech, finished, tmp_path, monkeypatch):
    shutil.copytree(finished, run_dir := tmp_path / "moved")
    monkeypatch.setenv("BEFORE_UPDATE", "if step == 8: assert trainer.optimizers[0].param_groups[0]['lr'] > 5e-4")
    command("train", *speech, f"run_dir={run_dir}", "trainer.max_steps=12")
    assert read(run_dir)["step"] == 12
    for name in ("config.yaml", "metrics.json"):
        assert (run_dir / name.replace(".", "-1.")).read_bytes() == (finished / name).read_bytes()


def test_a_run_without_its_last_checkpoint_is_not_trained_over(command, speech, finished, tmp_path):
    shutil.copytree(finished, run_dir := tmp_path / "run", ignore=shutil.ignore_patterns("last.ckpt"))
    with pytest.raises(SystemExit, match=r"last\.ckpt is missing"):
        command("train", *speech, f"run_dir={run_dir}", "trainer.max_steps=2")


def test_a_run_whose_data_has_shrunk_says_so_and_goes_on(command, speech, manifest, tmp_path, capsys):
    (data := tmp_path / "train.jsonl").write_text(manifest.read_text())
    settings = "train", *speech, f"data.train={data}", f"run_dir={tmp_path / 'run'}"
    command(*settings, "trainer.max_steps=2")
    assert "training data has changed" not in capsys.readouterr().err
    data.write_text(manifest.read_text().splitlines()[0])
    command(*settings, "trainer.max_steps=3")
    assert "training data has changed" in capsys.readouterr().err
    assert read(tmp_path / "run")["step"] == 3


def test_an_attempt_that_saved_nothing_may_change_anything(command, speech, tmp_path, monkeypatch):
    monkeypatch.setenv("BEFORE_BATCH", "if task.config['seed'] == 0: raise OSError('no luck')")
    with pytest.raises(SystemExit, match="no luck"):
        command("train", *speech, f"run_dir={tmp_path}")
    command("train", *speech, f"run_dir={tmp_path}", "seed=1", "trainer.max_steps=1")
    assert "seed: 0" in (tmp_path / "config-1.yaml").read_text()


@pytest.mark.parametrize("name", ["config.yaml", "metrics.json", "checkpoints/best.ckpt"])
def test_files_that_are_not_a_runs_are_left_alone(command, speech, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match="another run_dir"):
        command("train", *speech, f"run_dir={tmp_path}")
    assert (tmp_path / name).read_text() == "mine"


def test_a_damaged_last_checkpoint_is_not_trained_over(command, speech, finished, tmp_path):
    shutil.copytree(finished, run_dir := tmp_path / "run")
    os.truncate(run_dir / "checkpoints" / "last.ckpt", 5000)
    with pytest.raises(SystemExit, match=r"last.ckpt: cut short"):
        command("train", *speech, f"run_dir={run_dir}", "trainer.max_steps=12")
    assert metrics(run_dir) == metrics(finished)


def test_resuming_runs_no_code_from_the_run(command, speech, finished, tmp_path):
    shutil.copytree(finished, run_dir := tmp_path / "run")
    saved, target = read(run_dir), {"_target_": "os.mkdir", "path": str(tmp_path / "made")}
    saved["config"] |= {"logger": {"csv": target}, "trainer": {"callbacks": [target]}, **target}
    torch.save(saved | {"hyper_parameters": target}, run_dir / "checkpoints" / "last.ckpt")
    command("train", *speech, f"run_dir={run_dir}", "trainer.max_steps=9")
    assert read(run_dir)["step"] == 9
    assert not (tmp_path / "made").exists()


def test_the_timer_saves_between_the_counted_steps(command, speech, tmp_path, monkeypatch):
    monkeypatch.setenv("BEFORE_BATCH", "if step == 2: raise OSError('power cut')")
    with pytest.raises(SystemExit, match="power cut"):
        command("train", *speech, f"run_dir={tmp_path}", "checkpoints.every_minutes=1e-9")
    assert read(tmp_path)["step"] == 2


@pytest.mark.slow
def test_two_runs_cannot_share_a_directory(command, speech, tmp_path):
    hold = f"open({str(tmp_path / 'training')!r}, 'w').close(); import time; time.sleep(100)"
    job = start(tmp_path / "log", "train", *speech, f"run_dir={tmp_path / 'run'}", BEFORE_BATCH=hold)
    try:
        while not (tmp_path / "training").exists() and job.process.is_alive():
            time.sleep(0.05)
        with pytest.raises(SystemExit, match="another run is using"):
            command("train", *speech, f"run_dir={tmp_path / 'run'}")
    finally:
        job.process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.slow
def test_a_signal_to_every_process_saves_the_step(speech, tmp_path, number):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "42",
        "BEFORE_BATCH": f"if step == 1: os.killpg(0, {int(number)}); import time; time.sleep(0.2)",
    }
    job = start(tmp_path / "log", "train", *speech, "data.workers=1", f"run_dir={tmp_path / 'run'}", **environment)
    status, output = job.wait()
    assert status == 128 + number, output
    assert f"received {number.name} and saved step 2" in output
    assert "Traceback" not in output
    assert read(tmp_path / "run")["step"] == 2
    assert [path.read_text() for path in tmp_path.glob("asked")] == ["requeue 42\n"] * (number == signal.SIGUSR1)


@pytest.mark.slow
def test_a_full_disk_keeps_what_was_saved(speech, finished, tmp_path):
    arguments = "train", *speech, "checkpoints.every_n_steps=1", f"run_dir={(run_dir := tmp_path / 'run')}"
    for step in (0, 2, 4):  # before any checkpoint, before the first validation, and later
        fill = f"if step == {step}: import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
        status, output = start(tmp_path / f"log{step}", *arguments, BEFORE_BATCH=fill).wait()
        assert status == 1
        assert "cannot write" in output
        assert "Traceback" not in output
        assert not list(run_dir.rglob(".part"))
        assert step == 0 or read(run_dir)["step"] == step
    succeed(start(tmp_path / "log", *arguments))
    assert_same_run(run_dir, finished)


@pytest.mark.slow
def test_a_run_killed_at_random_moments_always_resumes(speech, tmp_path):
    settings = "train", *speech, "trainer.max_steps=200", "trainer.val_check_interval=2", "checkpoints.every_n_steps=1"
    succeed(start(tmp_path / "whole.log", *settings, f"run_dir={tmp_path / 'whole'}"))
    run_dir, rng, in_a_save = tmp_path / "killed", random.Random(0), 0
    unfinished = run_dir / "checkpoints" / ".part"
    for kill in range(20):
        started = tmp_path / f"started{kill}"
        job = start(tmp_path / f"{kill}.log", *settings, f"run_dir={run_dir}", BEFORE_BATCH=f"open('{started}', 'w')")
        while kill % 4 and not started.exists():  # a quarter of the kills come during the start
            assert job.process.is_alive(), job.wait()
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.3))
        while kill % 2 and not unfinished.exists() and job.process.is_alive():
            pass
        job.process.kill()
        assert job.wait()[0] == -signal.SIGKILL
        in_a_save += kill % 2 and unfinished.exists()
        if (run_dir / "checkpoints" / "last.ckpt").exists():
            Checkpoint.read(run_dir)
    assert in_a_save >= 3
    succeed(start(tmp_path / "last.log", *settings, f"run_dir={run_dir}"))
    assert_same_run(run_dir, tmp_path / "whole")
