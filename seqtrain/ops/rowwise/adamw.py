"""AdamW that steps only the rows which a sparse gradient lists."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from seqtrain.ops.checks import check_floating
from seqtrain.ops.precision import accumulation_dtype
from seqtrain.ops.rowwise.tables import coalesced_gradient

_MOMENTS = "exp_avg", "exp_avg_sq"


class _Operands(NamedTuple):
    """What the fused kernel gets of a parameter: all of it, or copies of some rows."""

    weights: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor


class RowwiseAdamW(Optimizer):
    """torch's fused AdamW, which for a sparse gradient is applied to the listed rows alone.

    A row that is not listed keeps its weights and moments: it has no momentum and no weight decay at that step. Bias
    correction counts the table's steps, which are those that listed any of its rows. A 16-bit table is stepped in
    float32, and what rounding takes off its weights is kept for their next step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = self.defaults | param_group
        for name in ("lr", "eps", "weight_decay"):
            if not options[name] >= 0:
                raise ValueError(f"{name} must be at least 0, got {options[name]}")
        if len(options["betas"]) != 2 or not all(0 <= beta < 1 for beta in options["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1), got {options['betas']}")
        if unsupported := [name for name in ("amsgrad", "maximize") if options.get(name)]:
            raise ValueError(f"RowwiseAdamW has no {unsupported[0]} option")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has rounded the state to its parameter's type, and left the step counts on the device they came from.
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                saved = state_dict["state"].get(key, {})
                for name, tensor in saved.items():
                    if name == "step" or ("remainder" in saved and _is_16_bit(parameter)):
                        self.state[parameter][name] = tensor.to(parameter.device, torch.float32)

    def _step_group(self, group: dict[str, Any]) -> None:
        operands, gathered = [], []
        for parameter in group["params"]:
            gradient = coalesced_gradient(parameter)
            if gradient is None or (gradient.is_sparse and not gradient.values().numel()):
                continue
            state = self._state_of(parameter, gradient.is_sparse)
            whole = parameter, gradient, state["exp_avg"], state["exp_avg_sq"]
            if not gradient.is_sparse and "remainder" not in state and _lie_alike(whole):
                operands.append(_Operands(*whole, state["step"]))
                continue
            if gradient.is_sparse:
                rows, values = gradient.indices()[0], gradient.values()
            else:  # a 16-bit table that this step also used as a matrix, or strides that the kernel cannot follow
                rows, values = torch.arange(len(parameter), device=parameter.device), gradient
            operands.append(_gather(parameter, state, rows, values))
            gathered.append((parameter, state, rows, operands[-1]))
        if not operands:
            return
        weights, gradients, exp_avgs, exp_avg_sqs, steps = map(list, zip(*operands, strict=True))
        options = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(weights, gradients, exp_avgs, exp_avg_sqs, [], steps, fused=True, **options)
        for arguments in gathered:
            _scatter(*arguments)

    def _state_of(self, parameter: Tensor, sparse: bool) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            check_floating("each parameter", parameter)
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            state.update({name: torch.zeros_like(parameter) for name in _MOMENTS})
        if sparse and _is_16_bit(parameter) and "remainder" not in state:
            state.update({name: state[name].float() for name in _MOMENTS})
            state["remainder"] = torch.zeros_like(parameter, dtype=torch.float32)
        return state


def _is_16_bit(parameter: Tensor) -> bool:
    return parameter.dtype != accumulation_dtype(parameter)


def _lie_alike(tensors: tuple[Tensor, ...]) -> bool:
    """The fused kernel walks through memory, and on the CPU does not check that it meets the same element of each."""
    return all(map(Tensor.is_contiguous, tensors)) or len(set(map(Tensor.stride, tensors))) == 1


def _gather(table: Tensor, state: dict[str, Tensor], rows: Tensor, values: Tensor) -> _Operands:
    weights, exp_avg, exp_avg_sq = (whole.index_select(0, rows) for whole in (table, *map(state.__getitem__, _MOMENTS)))
    if "remainder" in state:
        # Unlike a float32 copy of the table, a remainder cannot undo what others write to it, as `max_norm` does.
        weights = state["remainder"].index_select(0, rows).add_(weights)
    return _Operands(weights, values.to(weights.dtype).contiguous(), exp_avg, exp_avg_sq, state["step"])


def _scatter(table: Tensor, state: dict[str, Tensor], rows: Tensor, stepped: _Operands) -> None:
    rounded = stepped.weights.to(table.dtype)
    table.index_copy_(0, rows, rounded)
    for name in _MOMENTS:
        state[name].index_copy_(0, rows, getattr(stepped, name))
    if "remainder" in state:
        state["remainder"].index_copy_(0, rows, stepped.weights - rounded)
