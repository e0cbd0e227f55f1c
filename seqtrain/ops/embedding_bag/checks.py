"""Checks of the embedding bag's shapes, types and options. The kernels check the values."""

from torch import Tensor

from seqtrain.ops.checks import check_alike, check_floating, check_indices, check_shape

MODES = ("sum", "mean", "max")  # in the binding's order


def check_tensors(
    input: Tensor, weight: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None, include_last_offset: bool
) -> None:
    check_floating("weight", weight)
    if weight.dim() != 2:
        raise ValueError(f"weight must be (rows, dim), got shape {tuple(weight.shape)}")
    check_indices("input", input, None, "weight", weight)
    if input.dim() != (2 if offsets is None else 1):
        raise ValueError(
            f"input must be 2-D without offsets or 1-D with them, "
            f"got shape {tuple(input.shape)} {'without' if offsets is None else 'with'} offsets"
        )
    if offsets is not None:
        check_indices("offsets", offsets, None, "weight", weight)
        if offsets.dim() != 1:
            raise ValueError(f"offsets must be 1-D, got shape {tuple(offsets.shape)}")
        if include_last_offset and offsets.shape[0] == 0:
            raise ValueError("offsets must have at least 1 element with include_last_offset=True, got 0")
    if per_sample_weights is not None:
        check_alike("per_sample_weights", per_sample_weights, "weight", weight)
        check_shape("per_sample_weights", per_sample_weights, input.shape, "input", input)


def check_options(mode: str, max_norm: float | None, scale_grad_by_freq: bool, sparse: bool, weighted: bool) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
    if max_norm is not None and not max_norm >= 0:
        raise ValueError(f"max_norm must be None or at least 0, got {max_norm}")
    if mode == "max" and (scale_grad_by_freq or sparse or weighted):
        option = "scale_grad_by_freq" if scale_grad_by_freq else "sparse" if sparse else "per_sample_weights"
        raise ValueError(f"{option} needs mode 'sum' or 'mean', got 'max'")


def padding_row(padding_idx: int | None, weight: Tensor) -> int:
    """Counted from the table's start, or -1 for none."""
    if padding_idx is None:
        return -1
    rows = weight.shape[0]
    if isinstance(padding_idx, float) or not -rows <= padding_idx < rows:
        raise ValueError(
            f"padding_idx must be an integer from {-rows} to {rows - 1}, as weight has {rows} rows, got {padding_idx}"
        )
    return padding_idx % rows
