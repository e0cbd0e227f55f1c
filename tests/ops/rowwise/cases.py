"""Seeded parameters and gradients."""

import contextlib

import torch

ROWS, DIM = 23, 5


def random(*shape, seed, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def table_and_bias(device, dtype=torch.float32):
    return [random(*shape, seed=0, device=device, dtype=dtype).requires_grad_() for shape in [(ROWS, DIM), (DIM,)]]


def sparse_gradient(table, seed, count=9):
    """Not coalesced: its rows are out of order, and some repeat."""
    rows = torch.randint(len(table), (1, count), generator=torch.Generator().manual_seed(seed)).to(table.device)
    values = random(count, *table.shape[1:], seed=seed, device=table.device, dtype=table.dtype)
    return torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True)


def set_gradients(table, bias, seed, count=9):
    table.grad = sparse_gradient(table, seed, count)
    bias.grad = random(DIM, seed=seed, device=bias.device, dtype=bias.dtype)


@contextlib.contextmanager
def never_waiting_for_the_gpu():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
