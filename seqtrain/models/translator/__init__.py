"""A Transformer that can translate while it reads."""

from seqtrain.models.translator.model import MonotonicTransformer, Source, Written

__all__ = ["MonotonicTransformer", "Source", "Written"]
