"""Draws BLEU against average lagging, with a curve for each kind of policy, and prints the points."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from omegaconf import OmegaConf

from seqtrain.data.errors import InputError
from seqtrain.training.checkpoint import Checkpoint

Curves = dict[str, list[tuple[float, float]]]


def read_curves(folders: list[Path], split: str) -> Curves:
    """The (AL, BLEU) of each run of `train` or `evaluate`, by its model's policy."""
    curves: Curves = {}
    for folder in folders:
        metrics = json.loads((folder / "metrics.json").read_text("utf-8"))
        if f"{split}/al" not in metrics:
            raise InputError(f"{folder}: its metrics.json has no {split}/al")
        config = OmegaConf.load(folder / "config.yaml")
        model = config.model if "model" in config else Checkpoint.read(config.checkpoint).config["model"]
        curves.setdefault(model["policy"]["kind"], []).append((metrics[f"{split}/al"], metrics[f"{split}/bleu"]))
    return {kind: sorted(points) for kind, points in curves.items()}


def draw(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(6, 4))
    axes = figure.subplots()
    for kind, points in curves.items():
        if kind == "offline":  # its lag is the sentence's length, far off to the right
            axes.axhline(max(bleu for _, bleu in points), color="grey", linestyle="--", label=kind)
        else:
            axes.plot(*zip(*points, strict=True), marker="o", label=kind)
    axes.set(xlabel="Average lagging (source words)", ylabel="BLEU")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="the run_dir of each `train` or `evaluate` command")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--output", type=Path, default=Path("bleu_against_lag.png"), help="a .png, .svg or .pdf")
    arguments = parser.parse_args()
    try:
        curves = read_curves(arguments.folders, arguments.split)
        draw(curves, arguments.output)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
    for kind, points in curves.items():
        for lag, bleu in points:
            print(f"{kind}\t{lag:.2f}\t{bleu:.1f}")


if __name__ == "__main__":
    main()
