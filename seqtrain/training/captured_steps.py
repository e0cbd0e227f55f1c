"""Forward and backward passes replayed as CUDA graphs. A small model's step otherwise waits on Python."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqtrain.data.errors import InputError
from seqtrain.training.gradient import Costs, backpropagate

_MOST_GRAPHS = 256


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Any
    names: list[str]
    results: Tensor
    """The costs, then the number of tokens."""


class CapturedSteps:
    """Stands in for `backpropagate`, where a batch is a named tuple of tensors and the task never waits for the device.

    A shape of batch runs as usual the first time, and is captured the second. The parameters' `.grad` must exist and
    stay in place, as a `StepGradient` sees to.
    """

    def __init__(self, task: nn.Module) -> None:
        self._task = task
        self._parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._seen: set[tuple[torch.Size, ...]] = set()
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}

    def __call__(self, batch: Any) -> Costs:
        shapes = tuple(tensor.shape for tensor in batch)
        if shapes not in self._graphs:
            if shapes not in self._seen or len(self._graphs) == _MOST_GRAPHS:
                self._seen.add(shapes)
                with _uncached_autocast():
                    return backpropagate(self._task, batch)
            try:
                self._graphs[shapes] = self._capture(batch._make(tensor.clone() for tensor in batch))
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise InputError(
                    f"a CUDA graph cannot hold this model's step: add cuda_graphs=false.\n{error}"
                ) from error
        captured = self._graphs[shapes]
        torch._foreach_copy_(captured.batch, batch)
        captured.graph.replay()
        *values, tokens = captured.results.clone()
        return dict(zip(captured.names, values, strict=True)), tokens

    def _capture(self, batch: Any) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        # Other threads go on pinning batches.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            with _uncached_autocast():
                costs, tokens = self._task(batch)
            with torch.autocast("cuda", enabled=False):
                # `backward` would add each gradient with a kernel of its own, as would one with other strides here.
                gradients = torch.autograd.grad(costs["loss"], self._parameters, materialize_grads=True)
                sums: list[Any] = [parameter.grad for parameter in self._parameters]
                torch._foreach_add_(sums, list(map(_laid_out_like, gradients, sums)))
                results = torch.stack([value.detach().float() for value in (*costs.values(), tokens)])
        return _Graph(graph, batch, list(costs), results)


def _laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    return tensor if tensor.stride() == model.stride() else torch.empty_like(model).copy_(tensor)


def _uncached_autocast() -> torch.autocast:
    """A graph must hold its own casts of the weights. Plain runs do the same, so that capturing compiles nothing."""
    dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", dtype, enabled, cache_enabled=False)
