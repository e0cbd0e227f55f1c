"""Sequence models trained with PyTorch Lightning on exact, JIT-compiled CUDA and C++ ops."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqtrain.training.loading import load

__all__ = ["load"]


def __getattr__(name: str) -> Any:
    # Deferred, so that the ops need torch alone and the command line starts without it.
    if name == "load":
        from seqtrain.training.loading import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
