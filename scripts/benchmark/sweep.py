"""Every call at a tiny and a large odd size, beside its fastest peer."""

import sys
import traceback
from collections.abc import Callable, Container, Iterator

import torch
from harness import Case, Race, measure
from races import TINY, Races, Sizes

_ALLOWED_RATIO, _ALLOWED_MILLISECONDS = 1.1, 0.02


def _rows(device: torch.device) -> Iterator[tuple[str, Callable[[], Case | Race]]]:
    tiny, large = (Races(device, sizes).rows() for sizes in (TINY, Sizes()))
    return ((name, rows[name]) for name in tiny for rows in (tiny, large))


def _cells(race: Case | Race, device: torch.device) -> list[str]:
    ours = measure(race.ours, device).milliseconds
    theirs, peer = min((measure(step, device).milliseconds, name) for name, step in race.peers.items())
    is_slower = ours > max(_ALLOWED_RATIO * theirs, theirs + _ALLOWED_MILLISECONDS)
    verdict = f"{theirs / ours:.2f}x" + " SLOWER" * is_slower
    return [race.label.split(" (")[0], f"{ours:,.3f} ms", f"{theirs:,.3f} ms, {peer}", verdict]


def print_sweep(device: torch.device, chosen: Container[int] | None) -> None:
    """Results are not checked here. A row that fails is reported, and the rest still run."""
    print("| Row | Call | Size | seqtrain | Fastest peer | Speed-up |\n" + "|---" * 6 + "|")
    failed = []
    for number, (name, make) in enumerate(_rows(device), start=1):
        if chosen and number not in chosen:
            continue
        torch.manual_seed(0)
        try:
            cells = _cells(make(), device)
        except Exception as error:
            traceback.print_exc(limit=-3)
            cells = ["", "", "", f"FAILED: {type(error).__name__}"]
            failed.append(number)
        print(f"| {number} | {name} | {' | '.join(cells)} |", flush=True)
    if failed:
        sys.exit(f"these rows failed: {failed}")
