"""A language model of sparse Transformer blocks (Child et al., 2019)."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqtrain.models.checks import check_counts, check_rates
from seqtrain.models.cross_entropy import cross_entropies, padded_classes
from seqtrain.models.norms import unit_rms
from seqtrain.models.sparse_transformer.attention import KeyValueCache, Pattern
from seqtrain.models.sparse_transformer.block import SparseTransformerBlock
from seqtrain.models.sparse_transformer.feed_forward import FeedForward
from seqtrain.models.sparse_transformer.memory import ProductKeyMemory
from seqtrain.models.sparse_transformer.ngrams import NgramEmbedding


class SparseTransformer(nn.Module):
    """Labels are 0 to `vocab_size` - 1, and the label `vocab_size` comes before each document.

    See `conf/model/sparse_transformer.yaml`. `ngrams` holds the keyword arguments of `NgramEmbedding`, and `memory`
    those of `ProductKeyMemory` beside the `layers` that have one.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        dim: int,
        heads: int,
        layers: int,
        context: int,
        patterns: Sequence[Pattern] = (None,),
        key_heads: int | None = None,
        query_key_norm: bool = False,
        feed_forward: Annotated[Mapping[str, Any], FeedForward] | None = None,
        ngrams: Annotated[Mapping[str, Any], NgramEmbedding] | None = None,
        memory: Annotated[Mapping[str, Any], ProductKeyMemory] | None = None,
        dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        token_dropout: float = 0.0,
        consistency_weight: float = 0.0,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        check_counts(dim=dim, layers=layers, context=context)
        check_rates(embedding_dropout=embedding_dropout, token_dropout=token_dropout)
        if not consistency_weight >= 0:
            raise ValueError(f"consistency_weight cannot be negative ({consistency_weight})")
        if not isinstance(patterns, Sequence) or isinstance(patterns, str) or not patterns:
            raise ValueError(f"patterns must be a list of at least one, such as [{{kind: dense}}], not {patterns!r}")
        memory = dict(memory or {})
        memory_layers = memory.pop("layers", ())
        if not isinstance(memory_layers, Sequence) or not set(memory_layers) <= set(range(layers)):
            raise ValueError(f"memory.layers must be a list of layers from 0 to {layers - 1}, not {memory_layers!r}")
        self.boundary, self._dropped, self.context = vocab_size, vocab_size + 1, context
        self.token_dropout, self.consistency_weight = token_dropout, consistency_weight
        self.activation_checkpointing = activation_checkpointing
        self.embedding = NgramEmbedding(vocab_size + 2, dim, **ngrams or {"orders": ()})
        self.embedding_dropout = nn.Dropout(embedding_dropout)
        self.blocks: Any = nn.ModuleList(
            SparseTransformerBlock(
                dim,
                heads,
                patterns[layer % len(patterns)],
                key_heads=key_heads,
                query_key_norm=query_key_norm,
                feed_forward=feed_forward,
                memory=memory if layer in memory_layers else None,
                dropout=dropout,
            )
            for layer in range(layers)
        )
        self.output = nn.Linear(dim, padded_classes(vocab_size), bias=False)

    def forward(self, labels: Tensor, caches: Sequence[KeyValueCache] | None = None) -> Tensor:
        """The logits of what follows each of (B, T) labels: (B, T, vocab_size + 1).

        With `caches`, from `new_caches`, the positions that earlier calls were given are skipped, and have no logits.
        """
        if self.training and self.token_dropout:
            labels = labels.masked_fill(
                torch.rand_like(labels, dtype=torch.float32) < self.token_dropout, self._dropped
            )
        x = self.embedding_dropout(self.embedding(labels, caches[0].length if caches else 0))
        rotation = self.blocks[0].rotation(x, caches[0] if caches else None)
        replays_dropout = self.replays_dropout
        for layer, block in enumerate(self.blocks):
            if self.activation_checkpointing and self.training and not caches:
                x = checkpoint(block, x, None, rotation, use_reentrant=False, preserve_rng_state=replays_dropout)
            else:
                x = block(x, caches[layer] if caches else None, rotation)
        return self.output(unit_rms(x))[..., : self.boundary + 1]

    def costs(self, windows: Tensor) -> dict[str, Tensor]:
        """Of predicting all but the first of (B, 1 + T) labels, summed. `loss` is to be minimised."""
        consistency_weight = self.consistency_weight if self.training else 0.0
        if consistency_weight:
            windows = torch.cat([windows, windows])
        logits, targets = self(windows[:, :-1]), windows[:, 1:]
        nll, loss = cross_entropies(logits, targets, torch.ones_like(targets), 0.0, consistency_weight)
        return {"loss": loss / 2, "nll": nll / 2} if consistency_weight else {"loss": loss}

    def new_caches(self) -> list[KeyValueCache]:
        return [KeyValueCache(self.context) for _ in self.blocks]

    def compile_training(self) -> None:
        """Fuse the blocks' elementwise work in training mode. Each shape of batch is compiled once for all layers."""
        for block in self.blocks:
            block.compiles_training = True

    @property
    def replays_dropout(self) -> bool:
        """Whether the backward pass must rewind the random generator, which a CUDA graph cannot hold."""
        block = self.blocks[0]
        return self.activation_checkpointing and bool(block.dropout.p or block.feed_forward.dropout.p)
