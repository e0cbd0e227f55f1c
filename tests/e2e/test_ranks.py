"""Several processes against one. On a GPU they share it, through gloo."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch

from tests.e2e.tiny_runs import SCRIPTED, assert_same_run, metrics, read, start, start_ranks, succeed, tiny_settings

pytestmark = pytest.mark.slow

STEPS = ["trainer.max_steps=4", "trainer.val_check_interval=2", SCRIPTED]
WITHOUT_CHANCE = {
    "speech": ["model.encoder.dropout=0", "model.predictor.dropout=0", "model.spec_augment=null"],
    "translation": ["model.dropout=0", "model.policy.sample=false", "model.policy.warmup_share=0"],
    "language": ["model.dropout=0", "model.token_dropout=0", "model.ngrams.dropout=0"],
}
WITHOUT_CHANCE["speech"] += ["model.encoder.conv_norm=layer"]
WITHOUT_CHANCE["language"] += ["model.feed_forward.density=0.5", "model.feed_forward.block_size=16"]


def keep_gradients(folder):
    gradients = "{name: p.grad.to_dense().cpu() for name, p in task.named_parameters() if p.grad is not None}"
    return f"torch.save({gradients}, f'{folder}/{{trainer.world_size}}-{{rank}}-{{step}}.pt')"


@pytest.mark.parametrize("kind", WITHOUT_CHANCE)
def test_two_ranks_have_the_gradients_and_scores_of_one(manifest, tmp_path, device, kind):
    settings = ["train", *tiny_settings(kind, manifest), *STEPS, *WITHOUT_CHANCE[kind], "optim.lr=0"]
    settings += [f"trainer.accelerator={device.type}", "trainer.precision=32-true", "trainer.accumulate_grad_batches=2"]
    hooks = {"BEFORE_UPDATE": keep_gradients(tmp_path), "NVIDIA_TF32_OVERRIDE": "0"}
    alone = start(tmp_path / "log", *settings, f"run_dir={tmp_path / 'one'}", **hooks)
    succeed(alone, *start_ranks(tmp_path, 2, *settings, f"run_dir={tmp_path / 'two'}", **hooks))
    for step in range(4):
        expected, first, second = (torch.load(tmp_path / f"{name}-{step}.pt") for name in ("1-0", "2-0", "2-1"))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
        assert first.keys() == expected.keys()
        whole = torch.nn.utils.get_total_norm(expected.values())
        for name, gradient in expected.items():
            assert (first[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-7 * whole, name
    assert metrics(tmp_path / "two") == pytest.approx(metrics(tmp_path / "one"), rel=1e-5)


def test_one_item_on_three_ranks_is_trained_on_and_counted_once(trained_run, manifest, tmp_path):
    (single := tmp_path / "single.jsonl").write_text(manifest.read_text().splitlines()[0].replace('"}', ' more"}'))
    settings = [f"checkpoint={trained_run}", f"data.test={single}", "trainer=cpu"]
    succeed(start(tmp_path / "log", "evaluate", *settings, f"run_dir={tmp_path / 'one'}"))
    succeed(*start_ranks(tmp_path, 3, "evaluate", *settings, f"run_dir={tmp_path / 'three'}"))
    assert metrics(tmp_path / "three") == metrics(tmp_path / "one")
    assert 0 < metrics(tmp_path / "three")["test/wer"] < 1
    assert len((tmp_path / "three" / "test_transcripts.jsonl").read_text().splitlines()) == 1

    settings = [*tiny_settings("speech", single), *STEPS, f"run_dir={tmp_path / 'run'}"]
    assert "2 of the ranks never have work" in succeed(*start_ranks(tmp_path, 3, "train", *settings))[0]


def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_on_any_number(manifest, tmp_path):
    settings = ["train", *tiny_settings("speech", manifest), *STEPS]
    succeed(*start_ranks(tmp_path, 2, *settings, f"run_dir={tmp_path / 'whole'}"))
    settings.append(f"run_dir={(run_dir := tmp_path / 'stopped')}")
    hook = "if (rank, step) == (1, 2): os.kill(os.getpid(), 15)"
    for status, output in [job.wait() for job in start_ranks(tmp_path, 2, *settings, IN_VALIDATION=hook)]:
        assert status == 128 + signal.SIGTERM, output
        assert "saved step 2" in output
    succeed(*start_ranks(tmp_path, 2, *settings))
    assert_same_run(run_dir, tmp_path / "whole")
    succeed(start(tmp_path / "log", *settings, "trainer.max_steps=5"))
    assert read(run_dir)["training"]["position"]["batches"] == 5


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("if (rank, step) == (1, 1): raise KeyError('its own fault')", "its own fault"),
        ("if (rank, step) == (0, 1): raise OSError('disk on fire')", "disk on fire"),
        ("if (rank, step) == (1, 1): os.kill(os.getpid(), 9)", "rank 1 was killed"),
    ],
)
def test_a_failed_rank_ends_the_job_with_its_error(manifest, tmp_path, device, failure, message):
    # The other rank is stuck where no closed connection would wake it, as it is in a collective of NCCL's.
    hook = f"{failure}\nif step == 1: import time; time.sleep(1000)"
    settings = [*tiny_settings("speech", manifest), *STEPS, f"trainer.accelerator={device.type}"]
    jobs = start_ranks(tmp_path, 2, "train", *settings, f"run_dir={tmp_path / 'run'}", BEFORE_BATCH=hook)
    for status, output in [job.wait() for job in jobs]:
        assert status == -signal.SIGKILL or (status == 1 and message in output), output
    assert message in jobs[0].log.read_text()


def test_a_bad_step_on_one_rank_is_skipped_on_all(manifest, tmp_path, device):
    poison = "if rank == 1: task.model.features.mean += torch.nan if step == 1 else 0"
    cure = "if step == 0: task.mean = task.model.features.mean.clone()\ntask.model.features.mean.copy_(task.mean)"
    keep = f"torch.save(task.model.state_dict(), f'{tmp_path}/{{rank}}-{{step}}.pt')"
    settings = [*tiny_settings("speech", manifest), *STEPS, f"trainer.accelerator={device.type}"]
    hooks = {"BEFORE_BATCH": f"{cure}\n{keep}\n{poison}", "BEFORE_UPDATE": cure}
    outputs = succeed(*start_ranks(tmp_path, 2, "train", *settings, f"run_dir={tmp_path / 'run'}", **hooks))
    assert "Skipped step 2" in outputs[0]
    states = {path.stem: torch.load(path) for path in tmp_path.glob("*.pt")}
    floats = {key: [value for value in state.values() if value.is_floating_point()] for key, state in states.items()}
    for one, other in (("0-1", "0-2"), ("1-1", "1-2"), ("0-3", "1-3")):
        torch.testing.assert_close(floats[one], floats[other], atol=0, rtol=0)
    assert not all(map(torch.equal, floats["0-2"], floats["0-3"]))


def test_only_the_first_rank_reads_the_index_and_learns_the_tokenizer(manifest, tmp_path):
    forbid = (
        "import seqtrain.data.speech_module as data, seqtrain.data.tokenizer as tokenizer\n"
        "if os.environ['NODE_RANK'] == '1': data.SpeechData.__init__ = tokenizer.Tokenizer.train = None"
    )
    settings = [*tiny_settings("speech", manifest), "trainer.max_steps=1", f"run_dir={tmp_path / 'run'}"]
    succeed(*start_ranks(tmp_path, 2, "train", *settings, AT_START=forbid))


def test_one_rank_builds_the_kernels(manifest, tmp_path):
    settings = [*tiny_settings("speech", manifest), "trainer.max_steps=1", f"run_dir={tmp_path / 'run'}"]
    outputs = succeed(*start_ranks(tmp_path, 2, "train", *settings, SEQTRAIN_CACHE_DIR=str(tmp_path / "cache")))
    assert "".join(outputs).count("building") == len(list((tmp_path / "cache").rglob("*.so"))) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("kind", WITHOUT_CHANCE)
def test_nccl_takes_every_exchange(manifest, tmp_path, kind):
    settings = ["train", *tiny_settings(kind, manifest), *STEPS, "trainer.accelerator=cuda", "trainer.max_steps=12"]
    check = "assert torch.distributed.get_backend() == 'nccl'"
    succeed(start(tmp_path / "log", *settings, "trainer.strategy=ddp", f"run_dir={tmp_path}", BEFORE_BATCH=check))
    assert read(tmp_path)["step"] == 12


def run(*command, **environment):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.run(
        [sys.executable, "-m", *command], env=environment, capture_output=True, text=True, timeout=600
    )


def test_a_sweep_on_two_devices_is_refused_with_a_command_that_works(manifest, tmp_path):
    settings = [*tiny_settings("speech", manifest), *STEPS, "trainer=ddp", "trainer.devices=2", f"run_dir={tmp_path}"]
    refusal = run("seqtrain", "train", *settings, "seed=4,5", "--multirun")
    assert refusal.returncode == 1
    command = shlex.split(refusal.stderr.splitlines()[-1])

    stopped = run(*command, BEFORE_BATCH="if (rank, step) == (0, 1): os.kill(os.getpid(), 15)")
    assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
    failed = run(*command, BEFORE_BATCH="if rank == 1: raise KeyError('its own fault')")
    assert failed.returncode == 1
    assert "rank 1: KeyError: 'its own fault'" in failed.stderr
    result = run(*command)
    assert result.returncode == 0, result.stderr
    assert "2 ranks share" in result.stderr
    assert result.stdout.count("val/wer ") == 1
    assert (read(tmp_path / "0")["step"], read(tmp_path / "0")["config"]["seed"]) == (4, 4)


def test_torchrun(manifest, tmp_path):
    launcher = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "seqtrain"
    settings = [*tiny_settings("translation", manifest), *STEPS, f"run_dir={tmp_path}"]
    assert "add trainer=ddp" in run(*launcher, "train", *settings).stderr
    result = run(*launcher, "train", *settings, "trainer=ddp")
    assert result.returncode == 0, result.stderr
    assert "2 ranks share" in result.stderr


def test_the_slurm_script(manifest, tmp_path, pytestconfig):
    """With an `srun` that starts two nodes' tasks here."""
    tasks = 'for n in 0 1; do SLURM_PROCID=$n SLURM_NODEID=$n "$@" & done; wait -n && wait -n'
    for name, body in {"srun": tasks, "seqtrain": f'exec {sys.executable} -m seqtrain "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "JOB_ID": os.getpid(),
        "NODELIST": "127.0.0.1",
        "NNODES": 2,
        "NTASKS": 2,
        "NTASKS_PER_NODE": 1,
        "LOCALID": 0,
    }
    environment = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    settings = [*tiny_settings("language", manifest), "trainer.max_steps=2", f"run_dir={tmp_path / 'run'}"]
    script = pytestconfig.rootpath / "scripts" / "train.sbatch"
    result = subprocess.run(["bash", script, *settings], env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "2 ranks share" in result.stderr
