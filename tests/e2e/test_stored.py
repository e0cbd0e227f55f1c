"""What each format's seqtrain wrote must open, and mean the same, for ever. Never rewrite tests/stored: add a folder.

Each model has the `settings.txt` that trained its `run`, that run's `export`, and in `expected.json` its `behaviour`.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import seqtrain
from seqtrain.training.checkpoint import FORMAT_VERSION
from tests.e2e.tiny_runs import read

STORED = Path(__file__).parents[1] / "stored"
KINDS = "speech", "translation", "language"
FOLDERS = [f"{version}/{kind}" for version in range(1, FORMAT_VERSION + 1) for kind in KINDS]


@torch.no_grad()
def behaviour(kind, source):
    loaded = seqtrain.load(source, device="cpu")
    pieces = [int(piece) for piece in loaded.tokenizer.encode("seven zero eight")]
    labels, lengths = torch.tensor([pieces]), torch.tensor([len(pieces)])
    if kind == "speech":
        chirp = (1e-4 * torch.arange(8000, dtype=torch.float64).square()).sin().float()[None]
        costs = loaded.model(chirp, torch.tensor([8000]), labels, lengths)
    elif kind == "translation":
        ended = torch.tensor([[*pieces, loaded.model.end]])
        costs = loaded.model(ended, ended, lengths + 1)
    else:
        costs = loaded.model.costs(labels)
    return {"pieces": pieces, "loss": costs["loss"].item()}


@pytest.mark.parametrize("source", ["run", "export"])
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_stored_model_computes_what_it_did(folder, source):
    expected = json.loads((STORED / folder / "expected.json").read_text())
    actual = behaviour(Path(folder).name, STORED / folder / source)
    assert actual == expected | {"loss": pytest.approx(expected["loss"], rel=1e-4)}


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_stored_run_trains_on(command, folder, tmp_path):
    run = shutil.copytree(STORED / folder / "run", tmp_path / "run")
    command("train", *(STORED / folder / "settings.txt").read_text().split(), "trainer.max_steps=3", f"run_dir={run}")
    before, after = (read(path)["optimizer_states"][0]["state"][0]["step"] for path in (STORED / folder / "run", run))
    assert (before, after) == (2, 3)
