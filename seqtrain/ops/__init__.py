"""Fused CUDA and C++ operators for PyTorch. Importing compiles nothing: each builds on first use."""

from seqtrain.ops.embedding_bag.function import embedding_bag
from seqtrain.ops.embedding_bag.module import EmbeddingBag
from seqtrain.ops.monotonic.alignment import MonotonicAlignment, monotonic_alignment
from seqtrain.ops.monotonic.soft_attention import monotonic_soft_attention
from seqtrain.ops.rnnt.alignment import rnnt_align, rnnt_joint_align, rnnt_lattice
from seqtrain.ops.rnnt.joint import rnnt_joint_loss
from seqtrain.ops.rnnt.loss import rnnt_loss
from seqtrain.ops.rnnt.modules import RNNTJointLoss, RNNTLoss

__all__ = [
    "EmbeddingBag",
    "MonotonicAlignment",
    "RNNTJointLoss",
    "RNNTLoss",
    "embedding_bag",
    "monotonic_alignment",
    "monotonic_soft_attention",
    "rnnt_align",
    "rnnt_joint_align",
    "rnnt_joint_loss",
    "rnnt_lattice",
    "rnnt_loss",
]
