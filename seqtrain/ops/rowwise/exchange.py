"""Averages sparse gradients across ranks with dense collectives, which gloo and NCCL both have."""

from collections.abc import Iterable

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from seqtrain.ops.precision import accumulation_dtype
from seqtrain.ops.rowwise.tables import coalesced_gradient, listed, sparse_tables

_DENSE = -1  # in place of a count of rows


def exclude_tables_from_ddp(model: nn.Module, group: ProcessGroup | None = None) -> list[nn.Parameter]:
    """Makes a later `DistributedDataParallel(model)` leave the sparse tables alone, and returns them.

    Each rank gets the first rank's tables, as DDP would have seen to.
    """
    if isinstance(model, DistributedDataParallel):
        raise TypeError("exclude the tables before wrapping the model in DistributedDataParallel")
    tables = sparse_tables(model)
    excluded = set(tables)
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in excluded]
    names += [f".{name}" for name in names if "." not in name]  # DDP's other spelling of the root's own parameters
    names += getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    for table in tables:
        distributed.broadcast(table.detach(), group=group, group_src=0)
    return tables


@torch.no_grad()
def average_sparse_gradients(tables: Tensor | Iterable[Tensor], group: ProcessGroup | None = None) -> None:
    """Sets each table's `.grad` to the mean over the ranks: coalesced, and the same on each.

    Every rank must pass the same tables in the same order. A missing gradient counts as zero.
    """
    trained = [table for table in listed(tables) if table.requires_grad]
    if not trained:
        return
    own_counts = torch.tensor([_row_count(table) for table in trained], device=trained[0].device)
    counts_by_table = _all_gather(own_counts, group).T.tolist()
    # Raised only now, so that every rank raises and none is left waiting.
    for index, counts in enumerate(counts_by_table):
        if _DENSE in counts:
            raise ValueError(
                f"the table of shape {tuple(trained[index].shape)} has a dense gradient on rank "
                f"{counts.index(_DENSE)}: give it sparse=False, so that DistributedDataParallel averages it"
            )
    for table, counts in zip(trained, counts_by_table, strict=True):
        table.grad = _mean_gradient(table, counts, group)


def _row_count(table: Tensor) -> int:
    gradient = coalesced_gradient(table)
    return 0 if gradient is None else len(gradient.values()) if gradient.is_sparse else _DENSE


def _mean_gradient(table: Tensor, counts: list[int], group: ProcessGroup | None) -> Tensor:
    rows, values = table.new_zeros(max(counts), dtype=torch.int64), table.new_zeros(max(counts), *table.shape[1:])
    if table.grad is not None:
        count = len(table.grad.values())
        rows[:count], values[:count] = table.grad.indices()[0], table.grad.values()
    if any(counts):
        rows, values = (_concatenate_ranks(padded, counts, group) for padded in (rows, values))
    # Each rank sums the same terms in the same order, and so gets the same bits.
    terms = values.to(accumulation_dtype(table)) / len(counts)
    return torch.sparse_coo_tensor(rows[None], terms, table.shape, check_invariants=False).coalesce().to(table.dtype)


def _concatenate_ranks(padded: Tensor, counts: list[int], group: ProcessGroup | None) -> Tensor:
    return torch.cat([part[:count] for part, count in zip(_all_gather(padded, group), counts, strict=True)])


def _all_gather(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    gathered = tensor.new_empty(distributed.get_world_size(group), *tensor.shape)
    distributed.all_gather(list(gathered), tensor, group)
    return gathered
