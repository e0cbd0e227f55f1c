"""Loads a checkpoint's weights into a model that may differ from its own."""

from torch import Tensor, nn

from seqtrain.data.errors import InputError
from seqtrain.training.finetuning.patterns import Patterns, outline, select


def load_weights(model: nn.Module, weights: dict[str, Tensor], replace: Patterns) -> tuple[list[str], list[str]]:
    """Load all but what `replace` covers. Returns the model's tensors that stay new, and the checkpoint's left out."""
    own = model.state_dict()
    parts = [name for name, _ in model.named_modules() if name]
    replaced = set(select("replace", replace, dict.fromkeys([*own, *weights, *parts]), "part of the model"))
    kept = {name: tensor for name, tensor in weights.items() if name not in replaced}
    problems = {
        "the checkpoint lacks": [name for name in own if name not in kept and name not in replaced],
        "the model has no place for": [name for name in kept if name not in own],
        "the shapes differ in": [name for name in kept if name in own and not _fits(name, kept, own)],
    }
    if found := [f"{problem} {outline(names, own | weights)}" for problem, names in problems.items() if names]:
        raise InputError(
            f"the checkpoint does not fit these model settings: {'; '.join(found)}. "
            "Undo the change, or name the parts to start afresh in finetune.replace=[...]"
        )
    model.load_state_dict(own | kept)
    return [name for name in own if name in replaced], [name for name in weights if name not in own]


def _fits(name: str, weights: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    """A block-sparse layer takes whatever blocks its mask lists."""
    mask = f"{name.rpartition('.')[0]}.mask"
    name = mask if mask in weights and mask in own else name
    return weights[name].shape == own[name].shape
