"""Draws what a translator read before each word that it wrote."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

_INCHES_PER_WORD = 0.35


def draw_path(source: Sequence[str], written: Sequence[str], delays: Sequence[int], path: Path) -> None:
    """The path goes right to read a word and down to write one. What had been read is shaded."""
    figure = Figure(figsize=(2 + _INCHES_PER_WORD * len(source), 2 + _INCHES_PER_WORD * len(written)))
    axes = figure.subplots()
    read, rows = [0, *delays, len(source)], [0, *range(len(written) + 1)]
    axes.barh(range(len(written)), delays, height=1, align="edge", alpha=0.2)
    axes.step(read, rows, where="pre", linewidth=2, clip_on=False)
    axes.set_xticks([index + 0.5 for index in range(len(source))], source, rotation=60, ha="left", parse_math=False)
    axes.set_yticks([index + 0.5 for index in range(len(written))], written, parse_math=False)
    axes.set(xlim=(0, max(1, len(source))), ylim=(max(1, len(written)), 0), xlabel="read", ylabel="written")
    axes.xaxis.tick_top()
    figure.savefig(path, bbox_inches="tight")
