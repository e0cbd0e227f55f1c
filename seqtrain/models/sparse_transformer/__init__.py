"""A Transformer language model whose attention, feed-forward layers and input are sparse."""

from seqtrain.models.sparse_transformer.attention import KeyValueCache
from seqtrain.models.sparse_transformer.block import SparseTransformerBlock
from seqtrain.models.sparse_transformer.model import SparseTransformer

__all__ = ["KeyValueCache", "SparseTransformer", "SparseTransformerBlock"]
