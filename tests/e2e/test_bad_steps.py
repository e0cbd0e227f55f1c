"""Steps that are not finite, and memory that runs out."""

import json

import pytest
import torch

from seqtrain.training.language_task import LanguageTask
from seqtrain.training.speech_task import SpeechTask
from tests.e2e.tiny_runs import SCRIPTED, read, tiny_settings

SPOILERS = {"loss": lambda loss: loss + torch.inf, "gradient": lambda loss: loss + (loss - loss.detach()).sqrt()}


def spoil(monkeypatch, task_class, part, steps):
    forward = task_class.forward

    def spoiled(self, batch):
        costs, tokens = forward(self, batch)
        return costs | {"loss": SPOILERS[part](costs["loss"])} if self.global_step in steps else costs, tokens

    monkeypatch.setattr(task_class, "forward", spoiled)


@pytest.mark.parametrize("part", SPOILERS)
@pytest.mark.parametrize(("kind", "task_class"), [("speech", SpeechTask), ("language", LanguageTask)])
def test_a_bad_step_changes_nothing_and_is_named(
    command, manifest, tmp_path, monkeypatch, capsys, device, kind, task_class, part
):
    spoil(monkeypatch, task_class, part, steps={1})
    state = "[[*task.parameters()], trainer.optimizers[0].state_dict()['state']]"
    monkeypatch.setenv("BEFORE_BATCH", f"torch.save({state}, f'{tmp_path}/{{step}}.pt')")
    settings = [f"trainer.accelerator={device.type}", "++cuda_graphs=false", "trainer.max_steps=4", SCRIPTED]
    command("train", *tiny_settings(kind, manifest), *settings, f"run_dir={tmp_path}")
    before, skipped, after = (torch.load(tmp_path / f"{step}.pt") for step in (1, 2, 3))
    torch.testing.assert_close(skipped, before, atol=0, rtol=0)
    assert not all(map(torch.equal, skipped[0], after[0]))
    assert all(weight.isfinite().all() for weight in read(tmp_path)["weights"].values())
    entry = json.loads((tmp_path / "skipped_steps.jsonl").read_text())
    assert entry["step"] == 2
    assert f"{len(entry['items'])} items from {entry['items'][0]}" in capsys.readouterr().err


def test_a_run_of_bad_steps_stops_training(command, manifest, tmp_path, monkeypatch):
    spoil(monkeypatch, SpeechTask, "loss", steps={1, 2, 4, 5, 6})
    with pytest.raises(SystemExit, match="not finite in 3 steps in a row, up to step 7"):
        command("train", *tiny_settings("speech", manifest), "max_skipped_steps=3", f"run_dir={tmp_path}")


def test_memory_runs_out_before_the_first_step(command, manifest, tmp_path, monkeypatch, device):
    forward, steps = SpeechTask.forward, []
    longest = max(json.loads(line)["duration"] for line in manifest.read_text().splitlines())

    def greedy(self, batch):
        steps.append(self.global_step)
        if batch.audio_lengths.max() >= 0.99 * longest * self.model.sample_rate:
            torch.empty(1 << 48, device=self.device)
        return forward(self, batch)

    monkeypatch.setattr(SpeechTask, "forward", greedy)
    settings = ["data.batch_seconds=0.1", "data.speeds=[1]", "data.buckets=8", f"trainer.accelerator={device.type}"]
    with pytest.raises(SystemExit, match=r"out of memory: lower data\.batch_seconds"):
        command("train", *tiny_settings("speech", manifest), *settings, f"run_dir={tmp_path}")
    assert steps == [0]
