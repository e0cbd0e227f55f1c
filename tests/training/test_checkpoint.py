import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import seqtrain
from seqtrain.data.errors import InputError
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.training.checkpoint import FORMAT_VERSION, Checkpoint
from seqtrain.training.checkpoint_writer import BestCheckpoints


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
    for content in (b"", b"some text", whole[:-10], *(whole[:size] for size in range(100, len(whole), 9973))):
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


def offer(folder, step, score):
    BestCheckpoints(folder, keep_best=3).offer(
        SimpleNamespace(global_step=step, snapshot=lambda: custom_checkpoint(step)), score
    )


def ranking(folder):
    return {path.name: Checkpoint.read(path).step for path in folder.glob("*.ckpt")}


def test_the_best_checkpoints_are_ranked_and_ties_go_to_the_later(tmp_path):
    for step, score in enumerate([0.9, 0.3, 0.5, float("nan"), 0.3, 0.4, 0.8]):
        offer(tmp_path, step, score)
    assert ranking(tmp_path) == {"best.ckpt": 4, "best-2.ckpt": 1, "best-3.ckpt": 5}


@pytest.mark.parametrize("renames", range(9))
def test_the_ranking_survives_a_kill_among_its_renames(tmp_path, renames):
    for step, score in enumerate([0.5, 0.4, 0.3]):
        offer(tmp_path, step, score)
    allowed, rename = list(range(renames)), Path.replace
    with pytest.MonkeyPatch.context() as patch, suppress(IndexError):
        patch.setattr(Path, "replace", lambda *paths: (allowed.pop(), rename(*paths))[1])
        offer(tmp_path, 3, 0.2)
    offer(tmp_path, 2, 0.3)
    offer(tmp_path, 3, 0.2)
    assert ranking(tmp_path) == {"best.ckpt": 3, "best-2.ckpt": 2, "best-3.ckpt": 1}
