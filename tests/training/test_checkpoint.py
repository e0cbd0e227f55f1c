import os
from types import SimpleNamespace

import pytest
import torch

import seqtrain
from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.training.checkpoint import FORMAT_VERSION, Checkpoint
from seqtrain.training.checkpoint_writer import CheckpointWriter


class Custom(torch.nn.Linear):
    def __init__(self, vocab_size, width):
        super().__init__(width, vocab_size)


def custom_checkpoint(step=0):
    tokenizer = Tokenizer.train(["a b"], "char", 0)
    config = {"task": "speech", "model": {"architecture": f"{__name__}.Custom", "width": 3}}
    return Checkpoint(config, tokenizer.state(), Custom(len(tokenizer), 3).state_dict(), step)


def test_another_architecture_needs_its_class_from_the_caller(tmp_path):
    saved = custom_checkpoint()
    torch.save(saved.entries(), tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="not built in"):
        seqtrain.load(tmp_path / "model.ckpt")
    loaded = seqtrain.load(tmp_path / "model.ckpt", device="cpu", model_class=Custom)
    torch.testing.assert_close(loaded.model.state_dict(), saved.weights)


def test_a_run_directory_means_its_best_checkpoint_or_else_its_last(tmp_path):
    with pytest.raises(InputError, match="holds no checkpoints/best"):
        Checkpoint.read(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    for step, name in enumerate(["last.ckpt", "best.ckpt"]):
        torch.save(custom_checkpoint(step).entries(), tmp_path / "checkpoints" / name)
        assert Checkpoint.read(tmp_path).step == step


def test_unreadable_files_get_a_message(tmp_path):
    path, entries = tmp_path / "model.ckpt", custom_checkpoint().entries()
    torch.save(entries | {"seqtrain_format": FORMAT_VERSION + 1}, path)
    with pytest.raises(InputError, match="upgrade"):
        Checkpoint.read(path)
    whole = path.read_bytes()
    for content in (b"", b"some text", whole[:100], whole[: len(whole) // 2], whole[:-10]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="cut short"):
            Checkpoint.read(path)
    torch.save(entries["weights"], path)
    with pytest.raises(InputError, match="not a seqtrain checkpoint"):
        Checkpoint.read(path)


def test_reading_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(custom_checkpoint().entries() | {"extra": MakesAFolder()}, tmp_path / "model.ckpt")
    with pytest.raises(InputError):
        Checkpoint.read(tmp_path / "model.ckpt")
    assert not (tmp_path / "made").exists()


def test_the_best_checkpoints_are_ranked_and_ties_go_to_the_later(tmp_path):
    task = SimpleNamespace(adaptations=[], rank=lambda metrics: metrics["val/wer"].item())
    trainer = SimpleNamespace(
        state=SimpleNamespace(fn="fit"), sanity_checking=False, strategy=SimpleNamespace(save_checkpoint=torch.save)
    )
    writer = CheckpointWriter(task, tmp_path, every_n_steps=1, keep_best=3)
    for step, score in enumerate([0.9, 0.3, 0.5, float("nan"), 0.3, 0.4, 0.8]):
        task.snapshot = lambda step=step: custom_checkpoint(step)
        trainer.callback_metrics = {"val/wer": torch.tensor(score)}
        writer.on_validation_end(trainer, task)
    steps = {path.name: Checkpoint.read(path).step for path in tmp_path.iterdir()}
    assert steps == {"best.ckpt": 4, "best-2.ckpt": 1, "best-3.ckpt": 5}
