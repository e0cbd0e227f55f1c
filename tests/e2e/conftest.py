import json
import sys
from contextlib import ExitStack

import pytest
import torch

from seqtrain import cli
from seqtrain.data.corpus import read_corpus


def run_command(*arguments):
    """Run the command line in this process, which spares each test the seconds that importing torch takes."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        patch.setattr(sys, "argv", ["seqtrain", *arguments])
        cli.main()


@pytest.fixture(scope="session")
def command():
    return run_command


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """Eight utterances of the demo corpus."""
    path = tmp_path_factory.mktemp("data") / "eight.jsonl"
    entries = (
        {"audio_filepath": str(item.path), "offset": item.offset, "duration": item.duration, "text": item.text}
        for item in read_corpus("demo:train")[:8]
    )
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


@pytest.fixture(scope="session")
def train(manifest):
    """Train a one-layer model on `manifest`, for three steps unless told otherwise."""
    splits = [f"data.{split}={manifest}" for split in ("train", "val", "test")]
    small = ["model.encoder.layers=1", "model.encoder.subsampling_channels=8", "trainer.max_steps=3"]
    return lambda run_dir, *overrides: run_command("train", f"run_dir={run_dir}", *splits, *small, *overrides)


@pytest.fixture(scope="session")
def memorize(train):
    """Train until the model knows `manifest` by heart."""
    plain = ["data.speeds=[1]", "data.gain_db=0", "model.spec_augment=null", "data.repeat=50", "data.buckets=1"]
    steps = ["trainer.max_steps=150", "trainer.val_check_interval=100", "optim.lr=0.01", "model.predictor.kind=lstm"]
    return lambda run_dir, *overrides: train(run_dir, *plain, *steps, *overrides)


@pytest.fixture(scope="session")
def trained_run(memorize, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    memorize(run_dir)
    return run_dir
