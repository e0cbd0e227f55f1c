"""Measures a large speech corpus's cost: the time of a one-step training command, and the loader's memory."""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from seqtrain.data.speech_module import SpeechData
from seqtrain.data.tokenizer import Tokenizer

_FILES_IN_A_FOLDER, _WORDS_IN_A_TRANSCRIPT, _CLIP_SECONDS = 1000, 30, 1


def time_start(manifest: Path) -> None:
    settings = ["experiment=asr", "model=conformer_tiny", "data.batch_seconds=20", "trainer.max_steps=1"]
    with tempfile.TemporaryDirectory() as run_dir:
        paths = [f"data.train={manifest}", "data.val=null", f"run_dir={run_dir}"]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "seqtrain", "train", *settings, *paths], check=True)
    wall, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{wall:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU time, peak {usage.ru_maxrss / 1024:,.0f} MiB")


def measure_memory(manifest: Path, workers: list[int], epochs: int, batches: int) -> None:
    data = SpeechData(train=str(manifest), speeds=[0.9, 1, 1.1], gain_db=6, seed=0)
    data.build_datasets(Tokenizer.train(data.training_texts(), "bpe", 500), 16000)
    for data.workers in workers:
        loader = data.train_dataloader()
        for epoch in range(epochs):
            loader.sampler.set_epoch(epoch)
            count = sum(len(batch.indices) for batch in itertools.islice(loader, batches))
            children = [child.pid for child in multiprocessing.active_children()]
            total = sum(_mebibytes(pid, "Pss") for pid in [os.getpid(), *children])
            own = max((_mebibytes(pid, "Private_Dirty") for pid in children), default=0)
            print(
                f"{data.workers} workers, epoch {epoch + 1} ({count:,} clips): "
                f"{total:,.0f} MiB in all (PSS), at most {own:,.0f} MiB private to a worker"
            )
        del loader


def _mebibytes(pid: int, field: str) -> float:
    words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
    return int(words[words.index(f"{field}:") + 1]) / 1024


def _write_corpus(manifest: Path, count: int, durations: bool) -> None:
    """Each path is a hard link to its folder's first file. Words are made up, with Zipf's frequencies."""
    rng = np.random.default_rng(0)
    words = np.array(
        ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), rng.integers(2, 8))) for _ in range(90000)]
    )
    fields = {"duration": _CLIP_SECONDS} if durations else {}
    lines = []
    for number in range(count):
        name = f"{number // _FILES_IN_A_FOLDER}/{number}.flac"
        path = manifest.parent / name
        if number % _FILES_IN_A_FOLDER == 0:
            first = path
        if path == first and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, rng.uniform(-0.1, 0.1, 16000 * _CLIP_SECONDS), 16000)
        elif not path.exists():
            os.link(first, path)
        ranks = (len(words) ** rng.random(_WORDS_IN_A_TRANSCRIPT)).astype(int)
        lines.append(json.dumps({"audio_filepath": name, "text": " ".join(words[ranks].tolist()), **fields}) + "\n")
    manifest.write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["start", "memory"])
    parser.add_argument("folder", type=Path, help="where the corpus is made, and kept for the next time")
    parser.add_argument("--count", type=int, default=1_000_000, help="of utterances")
    parser.add_argument("--no-durations", dest="durations", action="store_false")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2, 8])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batches", type=int, default=50, help="that are read of each epoch")
    arguments = parser.parse_args()
    manifest = arguments.folder / f"{arguments.count}{'' if arguments.durations else '-bare'}.jsonl"
    if not manifest.exists():
        _write_corpus(manifest, arguments.count, arguments.durations)
    if arguments.measure == "start":
        time_start(manifest)
    else:
        measure_memory(manifest, arguments.workers, arguments.epochs, arguments.batches)


if __name__ == "__main__":
    main()
