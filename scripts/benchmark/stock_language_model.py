"""The language model with every part dense, as a careful user of stock PyTorch would write it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqtrain.data.windows import WindowBatch
from seqtrain.models.norms import unit_rms
from seqtrain.models.positions import rotate, rotations
from seqtrain.models.sparse_transformer import SparseTransformer
from seqtrain.training.gradient import Costs


class _Block(nn.Module):
    def __init__(self, dim: int, heads: int, hidden_dim: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(dim, dim, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(dim, hidden_dim, bias=False), nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        normalized = unit_rms(x).to(torch.bfloat16 if x.is_cuda else x.dtype)
        q, k, v = (layer(normalized).unflatten(-1, (self.heads, -1)) for layer in (self.query, self.key, self.value))
        heads = (part.transpose(1, 2) for part in (rotate(q, rotation), rotate(k, rotation), v))
        x = x + self.output(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(unit_rms(x))))


class StockLanguageModel(nn.Module):
    """Has the sizes of `like`, and no dropout. The helpers that it shares with it are plain PyTorch."""

    def __init__(self, like: SparseTransformer) -> None:
        super().__init__()
        first, (labels, dim) = like.blocks[0], like.embedding.table.weight.shape
        self.head_dim, self.rows = first.attention.head_dim, like.embedding.rows
        self.embedding, self.output = nn.Embedding(labels, dim), nn.Linear(dim, like.output.out_features, bias=False)
        sizes = dim, dim // self.head_dim, first.feed_forward.input.out_features
        self.blocks = nn.ModuleList(_Block(*sizes) for _ in like.blocks)
        for block in self.blocks:
            block.compile(fullgraph=True, dynamic=False)

    def forward(self, batch: WindowBatch) -> Costs:
        inputs, targets = batch.labels[:, :-1], batch.labels[:, 1:].flatten()
        x = self.embedding(self.rows(inputs)).sum(2)
        rotation = rotations(torch.arange(x.shape[1], device=x.device), self.head_dim)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if x.is_cuda else SDPBackend.FLASH_ATTENTION):
            for block in self.blocks:
                x = block(x, rotation)
        loss = F.cross_entropy(self.output(unit_rms(x)).flatten(0, 1), targets, reduction="sum")
        return {"loss": loss}, targets.new_full((), len(targets))
