"""The definition of the embedding bag, in plain and slow PyTorch. Use float64."""

import torch
from torch import Tensor


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Gathers a row for each index that counts, and pools the rows of each bag."""
    rows, positions = input.flatten().long(), torch.arange(input.numel(), device=input.device)
    if offsets is None:
        count, bags = len(input), positions // max(input.shape[1], 1)
    else:
        count = len(offsets) - include_last_offset
        bags = torch.bucketize(positions, offsets.long().contiguous(), right=True) - 1
    kept = (bags >= 0) & (bags < count)
    if padding_idx is not None:
        kept &= rows != padding_idx % len(weight)
    rows, bags = rows[kept], bags[kept]

    gathered = weight[rows]
    if scale_grad_by_freq and gathered.requires_grad:
        gathered.register_hook(lambda gradient: gradient / rows.bincount()[rows, None])
    if mode == "max":
        return _first_maxima(gathered, bags, count)
    if per_sample_weights is not None:
        gathered = gathered * per_sample_weights.flatten()[kept, None]
    if mode == "mean":
        gathered = gathered / bags.bincount()[bags, None]
    return weight.new_zeros(count, weight.shape[1]).index_add(0, bags, gathered)


def _first_maxima(gathered: Tensor, bags: Tensor, count: int) -> Tensor:
    """`max` along a dimension sends its gradient to the first of equals, and takes NaN for the largest."""
    zeros = gathered[:0].sum(0)
    maxima = [
        bag.max(0).values if len(bag) else zeros for bag in gathered.split(bags.bincount(minlength=count).tolist())
    ]
    return torch.stack(maxima) if maxima else gathered
