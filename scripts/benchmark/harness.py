"""Checks, times and tabulates implementations of one computation side by side."""

import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

# Runs the forward and backward pass once, and returns the result and its gradients.
Step = Callable[[], Sequence[Tensor]]

_SECONDS_PER_MEASUREMENT = 0.1
_FEWEST_RUNS, _MOST_RUNS = 5, 200
_OURS = "seqtrain"


@dataclass(frozen=True)
class Case:
    label: str
    ours: Step
    error: Callable[[], float]  # of our results and gradients, against a more precise computation
    bound: float
    peers: dict[str, Step] = field(default_factory=dict)
    operations: float = 0  # the fewest floating-point operations that any implementation must do
    traffic: float = 0  # the fewest bytes that it must move


class Race(NamedTuple):
    """A case that is only timed."""

    label: str
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    mebibytes: float | None

    def __str__(self) -> str:
        memory = "" if self.mebibytes is None else f", {self.mebibytes:,.0f} MiB"
        decimals = 3 if self.milliseconds < 1 else 2 if self.milliseconds < 10 else 1
        return f"{self.milliseconds:,.{decimals}f} ms{memory}"


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst over the tensors, and NaN if any is."""
    pairs = zip(actual, expected, strict=True)
    return float(torch.stack([(a.detach().to(b) - b.detach()).norm() / b.detach().norm() for a, b in pairs]).max())


def measure(step: Callable[[], object], device: torch.device) -> Measurement:
    """The median time after warm-up and, on a GPU, the peak memory above what was allocated before."""
    step()
    estimate = statistics.median(_milliseconds(step, 3, device))
    runs = int(min(max(1000 * _SECONDS_PER_MEASUREMENT / estimate, _FEWEST_RUNS), _MOST_RUNS))
    if device.type != "cuda":
        return Measurement(statistics.median(_milliseconds(step, runs, device)), None)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    median = statistics.median(_milliseconds(step, runs, device))
    return Measurement(median, (torch.cuda.max_memory_allocated() - before) / 2**20)


def reset_peak_resident() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_resident() -> float:
    """The most memory that this process has held since `reset_peak_resident`, in MiB."""
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) / 1024


def _milliseconds(step: Callable[[], object], runs: int, device: torch.device) -> list[float]:
    """Runs follow each other as in training, so each takes the longer of the host's time and the GPU's."""
    if device.type != "cuda":
        clock = [time.perf_counter()]
        for _ in range(runs):
            step()
            clock.append(time.perf_counter())
        return [1000 * (end - start) for start, end in itertools.pairwise(clock)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
    events[0].record()
    for event in events[1:]:
        step()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


@dataclass(frozen=True)
class Ceilings:
    """What the device manages on a large copy and a large matrix product, per millisecond."""

    traffic: float
    operations: float

    @classmethod
    def of(cls, device: torch.device) -> "Ceilings":
        size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (2048, torch.float32)
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        source, target = torch.randn(2, 8 * size * size, device=device, dtype=dtype)
        return cls(
            2 * source.nbytes / measure(lambda: target.copy_(source), device).milliseconds,
            2 * size**3 / measure(lambda: matrix @ matrix.T, device).milliseconds,
        )

    def floor(self, case: Case) -> float:
        return max(case.traffic / self.traffic, case.operations / self.operations)


def print_table(cases: Iterable[Case], device: torch.device, ceilings: Ceilings, peers: bool, profile: bool) -> None:
    """Prints a Markdown table, a row as soon as it is measured."""
    for index, case in enumerate(cases):
        steps = {_OURS: case.ours, **(case.peers if peers else {})}
        if index == 0:
            columns = list(steps)  # a later row may lack some of the first one's peers
            headings = ["Case", *columns, *(["Speed-up"] if len(steps) > 1 else []), "Floor", "Error"]
            print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
        error = case.error()
        if not error < case.bound:
            raise SystemExit(f"{case.label}: the relative error is {error:.1e}, and should be under {case.bound:.0e}")
        measured = {name: measure(step, device) for name, step in steps.items()}
        ours, *others = measured.values()
        speed_up = [f"{min(other.milliseconds for other in others) / ours.milliseconds:.1f}x"] if others else []
        times = [measured.get(name, "-") for name in columns]
        cells = [case.label, *times, *speed_up, f"{ceilings.floor(case):.2f} ms", f"{error:.0e}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        if profile:
            _print_kernels(case.ours)


def _print_kernels(step: Step, runs: int = 3) -> None:
    """A kernel that starts early to wait for the one before it is charged only from that one's end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(runs):
            step()
        torch.cuda.synchronize()
    totals: dict[str, list[float]] = {}
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    previous_end = 0.0
    for event in sorted(kernels, key=lambda event: event.time_range.end):
        name = re.sub(r"^void |seqtrain::\w+::\(anonymous namespace\)::", "", event.name).split("(")[0]
        totals.setdefault(name[:60], []).append(event.time_range.end - max(event.time_range.start, previous_end))
        previous_end = event.time_range.end
    for name, times in totals.items():
        print(f"    {sum(times) / runs:9.1f} us in {len(times) // runs:3} x {name}")
