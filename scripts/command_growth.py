"""Times `train`, `evaluate` and `predict` for each model on some data, and on ten times as much."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from seqtrain.data.corpus import read_corpus
from seqtrain.data.number_sentences import demo_pairs

_ONE_EPOCH = ["data.val=null", "data.test=null", "trainer.max_steps=-1", "trainer.max_epochs=1"]


def _write_inputs(folder: Path, copies: int) -> None:
    clips = [
        json.dumps(
            {"audio_filepath": str(clip.path), "offset": clip.offset, "duration": clip.duration, "text": clip.text}
        )
        for clip in read_corpus("demo:train")
    ]
    pairs = demo_pairs("train")[:5000]
    files = {
        "speech.jsonl": clips,
        "pairs.de": [source for source, _ in pairs],
        "pairs.en": [target for _, target in pairs],
        "text.txt": list(topics.values()),
    }
    folder.mkdir()
    for name, lines in files.items():
        (folder / name).write_text("".join(f"{line}\n" for line in lines) * copies, "utf-8")


def _commands(runs: Path, folder: Path, copies: int) -> Iterator[tuple[str, list[str]]]:
    languages = ["data.source=de", "data.target=en"]
    for demo, data, options, training, inputs in [
        ("asr_demo", "speech.jsonl", [], [], [f"input={folder}/speech.jsonl"]),
        ("translate_demo", "pairs", languages, [], [f"input={folder}/pairs.de"]),
        ("lm_demo", "text.txt", [], ["data.val_share=0"], ["input=A class is", f"decoding.max_tokens={2000 * copies}"]),
    ]:
        model, options = f"checkpoint={runs / demo}", [*options, f"run_dir={folder / demo}"]
        yield demo, ["train", f"experiment={demo}", f"data.train={folder / data}", *options, *_ONE_EPOCH, *training]
        yield demo, ["evaluate", model, f"data.test={folder / data}", *options]
        yield demo, ["predict", model, *inputs]


def _cost(arguments: list[str]) -> str:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "seqtrain", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: seqtrain {' '.join(arguments)}")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder with the runs of asr_demo, translate_demo and lm_demo")
    runs = parser.parse_args().runs
    print("| Model | Command | Once | Ten times |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        sides = []
        for copies in (1, 10):
            _write_inputs(folder := Path(scratch, str(copies)), copies)
            sides.append(_commands(runs, folder, copies))
        for (demo, once), (_, tenfold) in zip(*sides, strict=True):
            print(f"| `{demo}` | `{once[0]}` | {_cost(once)} | {_cost(tenfold)} |", flush=True)


if __name__ == "__main__":
    main()
