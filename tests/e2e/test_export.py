import json

import pytest
import torch

import seqtrain
from seqtrain.data.errors import InputError
from seqtrain.training import export
from seqtrain.training.checkpoint import Checkpoint
from seqtrain.training.tasks import new_task
from tests.training.test_configs import settings

EXPERIMENTS = {
    "speech": ["experiment=asr_demo", "data.train=demo:val"],
    "translation": ["experiment=translate_demo", "data.train=demo:val"],
    "bytes": ["experiment=lm_demo", "tokenizer.kind=bytes", "model.layers=1"],
}


def save_untrained(kind, path):
    cache = [f"data.cache_dir={path.parent / 'tokens'}"] * (kind == "bytes")
    task = new_task(settings(*EXPERIMENTS[kind], *cache))
    torch.save(Checkpoint(task.config, task.tokenizer.state(), task.model.state_dict(), 7).entries(), path)
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_untrained("speech", tmp_path_factory.mktemp("source") / "model.ckpt")


@pytest.mark.parametrize("kind", EXPERIMENTS)
def test_a_folder_holds_all_that_its_checkpoint_did(command, tmp_path, kind):
    path, output = save_untrained(kind, tmp_path / "model.ckpt"), tmp_path / "new" / "modèle, 1"
    command("export", f"checkpoint={path}", f"output={output}")
    assert sorted(file.name for file in output.iterdir()) == ["config.json", "model.safetensors", "tokenizer.model"]
    assert len({file.stat().st_mode for file in output.iterdir()}) == 1
    before, after = Checkpoint.read(path), Checkpoint.read(output)
    assert (after.config, after.tokenizer, after.step) == (before.config, before.tokenizer, 7)
    torch.testing.assert_close(seqtrain.load(output, device="cpu").model.state_dict(), before.weights, rtol=0, atol=0)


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
    command("export", f"checkpoint={source}", f"output={tmp_path}")
    for damage in (b"", b"not a model"):
        (tmp_path / "tokenizer.model").write_bytes(damage)
        with pytest.raises(InputError, match="tokenizer"):
            seqtrain.load(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"seqtrain_format": 99}))
    with pytest.raises(InputError, match="has format 99"):
        seqtrain.load(tmp_path)
