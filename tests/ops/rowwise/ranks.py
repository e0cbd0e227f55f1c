"""What each rank of the exchange's tests runs: `python -m tests.ops.rowwise.ranks FOLDER RANK`, for two gloo ranks."""

import contextlib
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from seqtrain.ops import EmbeddingBag, RowwiseAdamW, average_sparse_gradients, clip_grad_norm_, exclude_tables_from_ddp
from tests.ops.rowwise.cases import sparse_gradient, table_and_bias

# The rows that each rank looks up: uneven numbers, and none on one rank or on both.
COUNTS = [(9, 2), (0, 5), (4, None), (None, None)]


@contextlib.contextmanager
def process_group(backend, folder, rank, ranks):
    store = distributed.FileStore(str(folder / "store"), ranks)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60))
    try:
        yield
    finally:
        distributed.destroy_process_group()


def tables_with_gradients(rank, device, dtype):
    tables = [table_and_bias(device, dtype)[0] for _ in COUNTS]
    for table, counts in zip(tables, COUNTS, strict=True):
        table.grad = None if counts[rank] is None else sparse_gradient(table, rank, counts[rank])
    return tables


def exchanged_gradients(rank, device):
    tables = [
        table for dtype in (torch.float32, torch.bfloat16) for table in tables_with_gradients(rank, device, dtype)
    ]
    average_sparse_gradients(tables)
    assert all(table.grad.is_coalesced() for table in tables)
    return [(table.grad.indices(), table.grad.to_dense()) for table in tables]


def trained_weights(device, rank=0, ranks=None):
    """Four steps of two accumulated batches. Without `ranks`, one plain process takes each batch whole."""
    torch.manual_seed(rank)  # the ranks start apart
    model = nn.Sequential(EmbeddingBag(30, 4, sparse=True, padding_idx=0), nn.Linear(4, 1)).to(device)
    tables = exclude_tables_from_ddp(model) if ranks else []
    wrapped = DistributedDataParallel(model) if ranks else model
    optimizer = RowwiseAdamW(model.parameters(), lr=0.05)
    steps = torch.randint(30, (4, 2, 6, 3), generator=torch.Generator().manual_seed(0)).to(device)
    steps[1, :, 3:] = 0  # all padding, for the second rank
    for batches in steps:
        for batch in batches:
            (wrapped(batch.chunk(ranks or 1)[rank]) - 1).square().mean().backward()
        if ranks == 2 and rank == 1 and not batches[:, 3:].any():
            assert not model[0].weight.grad.to_dense().any(), "DDP has exchanged the table's gradient"
        average_sparse_gradients(tables)
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def main(folder, rank):
    with process_group("gloo", folder, rank, 2):
        table = tables_with_gradients(rank, "cpu", torch.float32)[0]
        table.grad = table.grad.to_dense() if rank else table.grad
        with pytest.raises(ValueError, match="dense gradient on rank 1"):
            average_sparse_gradients(table)
        with pytest.raises(TypeError, match="before wrapping"):
            exclude_tables_from_ddp(DistributedDataParallel(nn.Linear(1, 1)))
        results = {"gradients": exchanged_gradients(rank, "cpu"), "weights": trained_weights("cpu", rank, 2)}
        torch.save(results, folder / f"{rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
