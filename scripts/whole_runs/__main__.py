"""Times `seqtrain train` itself, data loading included, beside a plain Lightning script on the same batches."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from corpus import write_speech_corpus

_HERE = Path(__file__).parent
_SPEECH = ["experiment=asr_librispeech", "tokenizer.kind=word", "data.speeds=[1]", "data.repeat=20"]
_SPEECH += ["data.batch_size=30", "data.batch_seconds=1000"]
RUNS = {
    "speech_25m": [*_SPEECH, "model=conformer_medium"],
    "speech_110m": [*_SPEECH, "model=conformer_large", "model.encoder.subsampling=4"],
    "translator": ["experiment=translate_multi30k"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--lengths", type=Path, help="a TSV of real (frames, labels) pairs, under a heading")
    parser.add_argument("--audio", help="any speech corpus, from which FLAC files of those lengths are cut")
    parser.add_argument("--multi30k", help="the folder of that corpus")
    parser.add_argument("--utterances", type=int, default=3000)
    parser.add_argument("--warm-up", type=int, default=400, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=100, help="that are timed")
    parser.add_argument("--set", nargs="+", default=[], help="further settings for both sides")
    arguments = parser.parse_args()

    print("| Run | seqtrain, a second | Stock, a second | Speed-up | Steps | Warm-up | Memory |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(scratch, "train.jsonl")
        if any(name.startswith("speech") for name in arguments.runs):
            write_speech_corpus(manifest, arguments.audio, arguments.lengths, arguments.utterances)
        for name in arguments.runs:
            data = f"data.train={manifest}" if name.startswith("speech") else f"corpus={arguments.multi30k}"
            settings = [*RUNS[name], data, "data.val=null", "data.test=null", *arguments.set]
            _compare(name, settings, Path(scratch, name), arguments.warm_up, arguments.steps)


def _compare(name: str, settings: list[str], folder: Path, first: int, steps: int) -> None:
    folder.mkdir()
    stopwatch = f"{{_target_:stopwatch.Stopwatch,first:{first},steps:{steps},file:'{folder / 'ours.json'}'}}"
    own = [f"run_dir={folder / 'run'}", f"trainer.max_steps={first + steps}", f"trainer.callbacks=[{stopwatch}]"]
    _run("-m", "seqtrain", "train", *settings, *own)
    _run(_HERE / "stock.py", folder / "stock.json", first, steps, *settings)
    ours, stock = (json.loads((folder / f"{side}.json").read_text()) for side in ("ours", "stock"))
    cells = [
        f"{name}: {ours['parameters'] / 1e6:.0f}M and {stock['parameters'] / 1e6:.0f}M parameters",
        *(f"{stock['amount'] / side['seconds']:,.0f}" for side in (ours, stock)),
        f"{stock['seconds'] / ours['seconds']:.2f}x",
        " and ".join(f"{1000 * side['seconds'] / steps:.1f} ms" for side in (ours, stock)),
        f"{ours['warm_up']:.0f} s",
        " and ".join(f"{side['bytes'] / 2**30:.1f} GiB" for side in (ours, stock)),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def _run(*command: object) -> None:
    path = os.pathsep.join([str(_HERE), str(_HERE.with_name("benchmark")), os.environ.get("PYTHONPATH", "")])
    subprocess.run(
        [sys.executable, *map(str, command)], env=os.environ | {"PYTHONPATH": path}, stdout=sys.stderr, check=True
    )


if __name__ == "__main__":
    main()
