"""A whole training step of an embedding bag against the table's size, beside torch's SparseAdam and dense AdamW."""

import itertools
from collections.abc import Iterator

import torch
from harness import Case, Step, relative_error
from torch import Tensor, nn

from seqtrain.ops import EmbeddingBag, RowwiseAdamW, clip_grad_norm_
from seqtrain.training.averaging import WeightAverage

ROWS = 2**14, 2**18, 2**22
DIM, BAGS, SIZE = 32, 512, 16
BATCHES = 32  # taken in turn, so that a step does not find its rows in the cache
LR, MAX_NORM, DECAY = 0.01, 1.0, 0.999


def case_of(rows: int, clips_and_averages: bool, device: torch.device) -> Case:
    table, upstream = torch.randn(rows, DIM, device=device), torch.randn(BAGS, DIM, device=device)
    batches = torch.randint(rows, (BATCHES, BAGS, SIZE), device=device)

    def layer_of(kind: type[nn.EmbeddingBag], sparse: bool, weights: Tensor = table) -> nn.EmbeddingBag:
        return kind.from_pretrained(weights, freeze=False, mode="sum", sparse=sparse)

    def training(layer: nn.EmbeddingBag, optimizer: torch.optim.Optimizer) -> Step:
        inputs, steps = itertools.cycle(batches), itertools.count(1)
        # The peers get the usual dense average, and our clipping, since torch's takes no sparse gradient.
        averaged = layer if isinstance(layer, EmbeddingBag) else nn.ParameterList([layer.weight])
        average = WeightAverage(averaged, DECAY) if clips_and_averages else None

        def run() -> list[Tensor]:
            layer(next(inputs)).backward(upstream)
            if average:
                average.before_step()
                clip_grad_norm_(layer.weight, MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            if average:
                average.update(next(steps))
            return [layer.weight]

        return run

    ours, sparse, dense = (
        layer_of(EmbeddingBag, True),
        layer_of(nn.EmbeddingBag, True),
        layer_of(nn.EmbeddingBag, False),
    )
    our_step = training(ours, RowwiseAdamW(ours.parameters(), LR))
    used, renumbered = batches[0].unique(return_inverse=True)

    def error() -> float:
        """Of how far the first step moves its rows, against dense AdamW on a float64 table of those alone."""
        start = table[used].double()
        exact = layer_of(nn.EmbeddingBag, False, start.clone())
        exact(renumbered).backward(upstream.double())
        if clips_and_averages:
            nn.utils.clip_grad_norm_(exact.weight, MAX_NORM)
        torch.optim.AdamW(exact.parameters(), LR).step()
        return relative_error([our_step()[0][used] - start], [exact.weight - start])

    peers = {
        "SparseAdam": training(sparse, torch.optim.SparseAdam(sparse.parameters(), LR)),
        "dense AdamW": training(dense, torch.optim.AdamW(dense.parameters(), LR, fused=True)),
    }
    label = f"2^{rows.bit_length() - 1} x {DIM}, {BAGS} x {SIZE}" + ", clipped and averaged" * clips_and_averages
    tensors = 3 + clips_and_averages  # the table, two moments and the average, each read and written
    return Case(label, our_step, error, 1e-4, peers, traffic=2 * tensors * len(used) * table[0].nbytes)


def step_cases(device: torch.device) -> Iterator[Case]:
    return (case_of(rows, clips_and_averages, device) for clips_and_averages in (False, True) for rows in ROWS)
