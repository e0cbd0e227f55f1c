"""Forward and backward passes replayed as CUDA graphs. A small model's step otherwise waits on Python."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

_MOST_GRAPHS = 256

Costs = tuple[dict[str, Tensor], Tensor]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Any
    names: list[str]
    results: Tensor
    """The costs, then the number of tokens."""


class CapturedSteps:
    """Stands in for `task(batch)`, where a batch is a named tuple of tensors and the task never waits for the device.

    A shape of batch runs as usual the first time, and is captured the second. A replay also computes the gradient,
    which the loss that it returns hands to autograd, so accumulation, clipping and the optimizer work as they would.
    That loss must be differentiated before the next call.
    """

    def __init__(self, task: nn.Module) -> None:
        self._task = task
        self._parameters = {name: parameter for name, parameter in task.named_parameters() if parameter.requires_grad}
        self._gradient = torch.cat([parameter.detach().flatten() for parameter in self._parameters.values()])
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._seen: set[tuple[torch.Size, ...]] = set()
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}

    def __call__(self, batch: Any) -> Costs:
        shapes = tuple(tensor.shape for tensor in batch)
        if shapes not in self._graphs:
            if shapes not in self._seen or len(self._graphs) == _MOST_GRAPHS:
                self._seen.add(shapes)
                with _uncached_autocast():
                    return self._task(batch)
            self._graphs[shapes] = self._capture(batch._make(tensor.clone() for tensor in batch))
        captured = self._graphs[shapes]
        torch._foreach_copy_(captured.batch, batch)
        captured.graph.replay()
        *values, tokens = captured.results.clone()
        costs = dict(zip(captured.names, values, strict=True))
        costs["loss"] = _KnownGradient.apply(costs["loss"], self._gradient, *self._parameters.values())
        return costs, tokens

    def _capture(self, batch: Any) -> _Graph:
        # The parameters' own autograd nodes belong to the default stream, which a capture may not touch.
        # These are parameters too, or compiled code would take them for a new kind of input.
        leaves: dict[str, Any] = {
            name: nn.Parameter(parameter.detach()) for name, parameter in self._parameters.items()
        }
        graph = torch.cuda.CUDAGraph()
        # Other threads go on pinning batches.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            with _uncached_autocast():
                costs, tokens = functional_call(self._task, leaves, (batch,))
            with torch.autocast("cuda", enabled=False):
                gradients = torch.autograd.grad(costs["loss"], list(leaves.values()), materialize_grads=True)
                torch.cat([gradient.flatten() for gradient in gradients], out=self._gradient)
                results = torch.stack([value.detach().float() for value in (*costs.values(), tokens)])
        return _Graph(graph, batch, list(costs), results)


def _uncached_autocast() -> torch.autocast:
    """A graph must hold its own casts of the weights. Plain runs do the same, so that capturing compiles nothing."""
    dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", dtype, enabled, cache_enabled=False)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradient: Tensor, *parameters: Tensor) -> Tensor:
        ctx.gradient, ctx.parameters = gradient, parameters
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._utils._unflatten_dense_tensors(ctx.gradient * scale, ctx.parameters)
