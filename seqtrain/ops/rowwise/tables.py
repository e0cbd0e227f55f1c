"""Finds a model's sparse tables, and reads their gradients."""

from collections.abc import Iterable

from torch import Tensor, nn

from seqtrain.ops.precision import accumulation_dtype


def sparse_tables(model: nn.Module) -> list[nn.Parameter]:
    """The `weight` of each module whose `sparse` is True, such as an `EmbeddingBag` or `nn.Embedding`, once each."""
    weights = (getattr(module, "weight", None) for module in model.modules() if getattr(module, "sparse", None) is True)
    return list(dict.fromkeys(weight for weight in weights if isinstance(weight, nn.Parameter)))


def coalesced_gradient(parameter: Tensor) -> Tensor | None:
    """The parameter's `.grad`. A sparse one is first replaced by its coalesced form, so that a step pays once."""
    gradient = parameter.grad
    if gradient is None or not gradient.is_sparse:
        return gradient
    if gradient.sparse_dim() != 1:
        raise ValueError(
            f"a sparse gradient must list whole rows, but that of a parameter of shape {tuple(parameter.shape)} "
            f"has {gradient.sparse_dim()} sparse dimensions"
        )
    if not gradient.is_coalesced():
        parameter.grad = gradient.to(accumulation_dtype(gradient)).coalesce().to(gradient.dtype)
    return parameter.grad


def listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Iterating over a lone tensor would give its rows."""
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
