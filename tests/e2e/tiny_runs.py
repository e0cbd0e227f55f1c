"""Runs of a few steps for each model, in this process or in others."""

import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import Callback

from seqtrain import cli

_TRANSLATION = ["experiment=translate_demo", "data.batch_tokens=256", "tokenizer.vocab_size=100"]
_LANGUAGE = ["experiment=lm_demo", "model.context=32", "data.batch_tokens=160", "model.ngrams.sparse=true"]


def tiny_settings(kind, manifest):
    """An epoch has three to five batches. `manifest` lies in a folder that the other kinds' data may share."""
    if kind == "speech":
        model = ["model.encoder.layers=1", "model.encoder.subsampling_channels=8", "model.encoder.dropout=0.1"]
        data, own = manifest, [*model, "data.batch_seconds=5", "data.buckets=1"]
    elif kind == "translation":
        data, own = manifest.with_name("pairs.tsv"), [*_TRANSLATION, "data.buckets=2", "model.dropout=0.1"]
        pairs = "".join(f"{'eins ' * (n % 7)}zwei {n}\t{'one ' * (n % 5)}two {n}\n" for n in range(0, 900, 10))
        data.write_text(pairs)
    else:
        data, own = manifest.with_name("book.txt"), [*_LANGUAGE, "model.dropout=0.1", "decoding.max_tokens=2"]
        data.write_text(" ".join(str(n * n) for n in range(120)))
    return [*own, f"data.train={data}", f"data.val={data}", "data.test=null", "logger=[]"]


def read(run_dir, name="last.ckpt"):
    return torch.load(run_dir / "checkpoints" / name, weights_only=True, map_location="cpu")


def metrics(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


def assert_same_run(actual, expected):
    """Bit for bit: the live weights, the averaged ones, the optimizer, the best checkpoints and the scores."""
    names = sorted(path.name for path in (expected / "checkpoints").glob("*.ckpt"))
    assert sorted(path.name for path in (actual / "checkpoints").glob("*.ckpt")) == names
    for name in names:
        parts = [
            [saved["step"], saved["weights"], saved.get("state_dict"), saved.get("optimizer_states")]
            for saved in (read(actual, name), read(expected, name))
        ]
        torch.testing.assert_close(*parts, atol=0, rtol=0)
    assert metrics(actual) == metrics(expected)


class Scripted(Callback):
    """Runs the Python in the environment variable of each hook's name, so that the settings stay the same."""

    def _run(self, hook, trainer, task):
        if trainer.state.fn == "fit":
            names = {"os": os, "torch": torch, "trainer": trainer, "task": task}
            exec(os.environ.get(hook, ""), names | {"step": trainer.global_step, "rank": trainer.global_rank})

    def on_train_batch_start(self, trainer, task, *_):
        self._run("BEFORE_BATCH", trainer, task)

    def on_before_optimizer_step(self, trainer, task, *_):
        self._run("BEFORE_UPDATE", trainer, task)

    def on_validation_batch_start(self, trainer, task, *_):
        self._run("IN_VALIDATION", trainer, task)


SCRIPTED = f"trainer.callbacks=[{{_target_:{__name__}.Scripted}}]"

# A fork of a process that has only imported things starts at once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["seqtrain.training.runs", "torch._dynamo", "hydra"])


class Job(NamedTuple):
    process: multiprocessing.Process
    log: Path

    def wait(self):
        """The exit status and the output."""
        self.process.join(300)
        self.process.kill()
        return self.process.exitcode, self.log.read_text()


def start(log, *arguments, **environment):
    """The command line, in a process group of its own."""
    log.touch()
    process = _CONTEXT.Process(target=_main, args=(log, arguments, os.environ | environment))
    process.start()
    return Job(process, log)


def start_ranks(folder, count, *arguments, **environment):
    """As so many nodes of one device."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    cluster = ["trainer.strategy=ddp", "trainer.devices=1", f"trainer.num_nodes={count}", "distributed_backend=gloo"]
    return [
        start(folder / f"rank{rank}.log", *arguments, *cluster, NODE_RANK=str(rank), **environment)
        for rank in range(count)
    ]


def succeed(*jobs):
    """Their outputs."""
    results = [job.wait() for job in jobs]
    assert not any(status for status, _ in results), results
    return [output for _, output in results]


def _main(log, arguments, environment):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = ["seqtrain", *arguments]
    exec(os.environ.get("AT_START", ""), {"os": os})
    cli.main()
