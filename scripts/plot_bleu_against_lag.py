"""Draws BLEU against average lagging, with a curve for each kind of policy, and prints the points."""

import argparse
import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from omegaconf import OmegaConf

from seqtrain.data.errors import InputError
from seqtrain.training.checkpoint import Checkpoint

Curves = dict[str, list[tuple[float, float, Path]]]


def read_curves(folders: list[Path], split: str) -> Curves:
    """The AL, BLEU and folder of each run of `train` or `evaluate` within the folders, by its model's policy."""
    curves: Curves = {}
    for folder in sorted({path.parent for top in folders for path in top.rglob("metrics.json")}):
        metrics = json.loads((folder / "metrics.json").read_text("utf-8"))
        if f"{split}/al" not in metrics:
            print(f"{folder}: left out, as it has no {split}/al", file=sys.stderr)
            continue
        config = OmegaConf.load(folder / "config.yaml")
        model = config.model if "model" in config else Checkpoint.read(config.checkpoint).config["model"]
        point = metrics[f"{split}/al"], metrics[f"{split}/bleu"], folder
        curves.setdefault(model["policy"]["kind"], []).append(point)
    if not curves:
        raise InputError(f"no run in {', '.join(map(str, folders))} has a translator's {split} scores")
    return {kind: sorted(points) for kind, points in curves.items()}


def draw(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(6, 4))
    axes = figure.subplots()
    for kind, points in curves.items():
        lags, bleus, _ = zip(*points, strict=True)
        if kind == "offline":  # its lag is the sentence's length, far off to the right
            axes.axhline(max(bleus), color="grey", linestyle="--", label=kind)
        else:
            axes.plot(lags, bleus, marker="o", label=kind)
    axes.set(xlabel="Average lagging (source words)", ylabel="BLEU")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", nargs="+", type=Path, help="the run_dir of `train` or `evaluate` commands, or folders of them"
    )
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--output", type=Path, default=Path("bleu_against_lag.png"), help="a .png, .svg or .pdf")
    arguments = parser.parse_args()
    try:
        curves = read_curves(arguments.folders, arguments.split)
        draw(curves, arguments.output)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"Drew {arguments.output}", file=sys.stderr)
    print("policy\tAL\tBLEU\trun")
    for kind, points in curves.items():
        for lag, bleu, folder in points:
            print(f"{kind}\t{lag:.2f}\t{bleu:.1f}\t{folder}")


if __name__ == "__main__":
    main()
