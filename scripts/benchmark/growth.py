"""How each call's time and memory grow when one of its sizes is multiplied by ten."""

import ctypes
import gc
from collections.abc import Callable, Container
from dataclasses import replace

import torch
from harness import Measurement, measure, peak_resident, reset_peak_resident
from races import Races, Sizes

_USUAL = Sizes(tokens=301, sequences=1, length=1201, optimized_rows=2**16, greedy_batch=5)
_LATTICE = "batch", "frames", "labels", "classes"
_SIZES = {
    "`rnnt_loss`": _LATTICE,
    "`rnnt_joint_loss`": (*_LATTICE, "joint"),
    "`rnnt_joint_loss`, TDT": ("frames", "labels"),
    "`rnnt_lattice`": ("frames", "labels"),
    "`rnnt_align`": ("frames", "labels"),
    "`rnnt_joint_align`": ("frames", "labels"),
    "`monotonic_alignment`": ("grids", "target", "source"),
    "`monotonic_soft_attention`": ("target", "source"),
    "`monotonic_soft_attention`, chunks of 3": ("target", "source"),
    "`block_sparse_linear`": ("tokens", "in_blocks", "out_blocks"),
    "`block_sparse_weight_grad`": ("tokens", "out_blocks"),
    "`block_sparse_attention`": ("sequences", "heads", "length"),
    "`BlockSparseAttention`": ("length",),
    "`embedding_bag`": ("rows", "dim", "bags", "bag_size"),
    "`RowwiseAdamW`": ("optimized_rows",),
    "`clip_grad_norm_`": ("gradients", "gradient_size"),
    "Greedy search": ("greedy_batch", "greedy_frames"),
    "Greedy search, TDT": ("greedy_frames",),
    "Beam search": ("beam_batch", "beam_frames", "beam"),
    "Translation": ("sentences", "sentence_length"),
    "Translation, beam": ("sentences", "sentence_length"),
    "Generation": ("prompt", "generated"),
}


def _resident_growth(step: Callable[[], object]) -> float:
    """In MiB. Free pages first go back to the system, so that the step cannot reuse them unseen."""
    ctypes.CDLL(None).malloc_trim(0)
    reset_peak_resident()
    before = peak_resident()
    step()
    return peak_resident() - before


def _cost(name: str, sizes: Sizes, device: torch.device) -> Measurement:
    gc.collect()
    torch.manual_seed(0)
    step = Races(device, sizes).rows()[name]().ours
    cost = measure(step, device)
    return cost if device.type == "cuda" else replace(cost, mebibytes=_resident_growth(step))


def print_growth(device: torch.device, chosen: Container[int] | None) -> None:
    print("| Row | Call | Size | Usual | Ten times | Time | Memory |\n" + "|---" * 7 + "|")
    for number, (name, fields) in enumerate(_SIZES.items(), start=1):
        if chosen and number not in chosen:
            continue
        usual = _cost(name, _USUAL, device)
        for field in fields:
            size = getattr(_USUAL, field)
            large = _cost(name, replace(_USUAL, **{field: 10 * size}), device)
            ratios = large.milliseconds / usual.milliseconds, max(large.mebibytes, 1) / max(usual.mebibytes, 1)
            cells = [number, name, f"{field}, {size}", usual, large, *(f"{ratio:.1f}x" for ratio in ratios)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
