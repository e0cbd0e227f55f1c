"""Sequence models trained with PyTorch Lightning on exact, JIT-compiled CUDA and C++ ops."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqtrain.training.export import export_model as export
    from seqtrain.training.loading import load

__all__ = ["export", "load"]


def __getattr__(name: str) -> Any:
    # Deferred, so that the ops need torch alone and the command line starts without it.
    if name == "load":
        from seqtrain.training.loading import load

        return load
    if name == "export":
        from seqtrain.training.export import export_model

        return export_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
