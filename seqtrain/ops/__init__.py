"""Fused CUDA and C++ operators for PyTorch. Importing compiles nothing: each builds on first use."""

from seqtrain.ops.block_sparse.function import block_sparse_linear
from seqtrain.ops.block_sparse.layout import BlockLayout
from seqtrain.ops.block_sparse.module import BlockSparseLinear
from seqtrain.ops.block_sparse.weight_grad import block_sparse_weight_grad
from seqtrain.ops.embedding_bag.function import embedding_bag
from seqtrain.ops.embedding_bag.module import EmbeddingBag
from seqtrain.ops.monotonic.alignment import MonotonicAlignment, monotonic_alignment
from seqtrain.ops.monotonic.soft_attention import monotonic_soft_attention
from seqtrain.ops.rnnt.alignment import rnnt_align, rnnt_joint_align, rnnt_lattice
from seqtrain.ops.rnnt.joint import rnnt_joint_loss
from seqtrain.ops.rnnt.loss import rnnt_loss
from seqtrain.ops.rnnt.modules import RNNTJointLoss, RNNTLoss

__all__ = [
    "BlockLayout",
    "BlockSparseLinear",
    "EmbeddingBag",
    "MonotonicAlignment",
    "RNNTJointLoss",
    "RNNTLoss",
    "block_sparse_linear",
    "block_sparse_weight_grad",
    "embedding_bag",
    "monotonic_alignment",
    "monotonic_soft_attention",
    "rnnt_align",
    "rnnt_joint_align",
    "rnnt_joint_loss",
    "rnnt_lattice",
    "rnnt_loss",
]
