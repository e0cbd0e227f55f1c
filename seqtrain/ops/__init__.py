"""Fused CUDA and C++ operators for PyTorch. Importing compiles nothing: each builds on first use."""

from seqtrain.ops.attention.function import BlockSparseAttention, block_sparse_attention
from seqtrain.ops.attention.pattern import AttentionPattern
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
from seqtrain.ops.rowwise.adamw import RowwiseAdamW
from seqtrain.ops.rowwise.clipping import clip_grad_norm_, clip_grad_value_
from seqtrain.ops.rowwise.exchange import average_sparse_gradients, exclude_tables_from_ddp
from seqtrain.ops.rowwise.tables import sparse_tables

__all__ = [
    "AttentionPattern",
    "BlockLayout",
    "BlockSparseAttention",
    "BlockSparseLinear",
    "EmbeddingBag",
    "MonotonicAlignment",
    "RNNTJointLoss",
    "RNNTLoss",
    "RowwiseAdamW",
    "average_sparse_gradients",
    "block_sparse_attention",
    "block_sparse_linear",
    "block_sparse_weight_grad",
    "clip_grad_norm_",
    "clip_grad_value_",
    "embedding_bag",
    "exclude_tables_from_ddp",
    "monotonic_alignment",
    "monotonic_soft_attention",
    "rnnt_align",
    "rnnt_joint_align",
    "rnnt_joint_loss",
    "rnnt_lattice",
    "rnnt_loss",
    "sparse_tables",
]
