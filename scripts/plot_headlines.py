"""Draws the README's chart from the tables of docs/benchmarks.md."""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

_DOCS = Path(__file__).parents[1] / "docs"


class Headline(NamedTuple):
    label: str
    section: str
    row: str
    """How its first cell begins. The section's first such row counts."""
    ours: int
    theirs: int


HEADLINES = [
    Headline("Joint and RNN-T loss, against torchaudio", "`rnnt_joint_loss`", "30, 400-280", 1, 2),
    Headline("The same, against a compiled joint and warp-rnnt", "`rnnt_joint_loss`", "30, 400-280", 1, 4),
    Headline("Embedding bag, against torch", "`embedding_bag`", "2^20 x 128", 3, 4),
    Headline("Sparse attention, against dense cuDNN", "`block_sparse_attention`", "fixed(128, 32)", 1, 3),
    Headline("Block-sparse linear at 25%, against dense cuBLAS", "`block_sparse_linear`", "128, 25%", 6, 7),
    Headline("Language model's step, against a compiled dense one", "A language model's training step", "4 x", 1, 2),
    Headline("Parakeet's fine-tuning step, against transformers", "Parakeet's fine-tuning step", "16 of", 1, 2),
]


def speed_up(page: str, headline: Headline) -> float:
    section = page.split(f"\n## {headline.section}\n")[1]
    cells = next(line for line in section.splitlines() if line.startswith(f"| {headline.row}")).split("|")[1:]
    ours, theirs = (re.findall(r"([\d.,]+) ms", cells[column])[0] for column in (headline.ours, headline.theirs))
    return float(theirs.replace(",", "")) / float(ours.replace(",", ""))


def main() -> None:
    page = (_DOCS / "benchmarks.md").read_text("utf-8")
    figure = Figure(figsize=(5, 0.36 * len(HEADLINES) + 0.6))
    axes = figure.subplots()
    bars = axes.barh([headline.label for headline in HEADLINES], [speed_up(page, headline) for headline in HEADLINES])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="grey", linestyle="--")
    axes.invert_yaxis()
    axes.set_xlabel("Speed-up on an H200")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_DOCS / "figures" / "headlines.png", bbox_inches="tight", dpi=110)


if __name__ == "__main__":
    main()
