"""An encoder-decoder Transformer whose encoder is causal and whose cross-attention is monotonic."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.checks import check_counts, check_rates
from seqtrain.models.cross_entropy import cross_entropies, padded_classes
from seqtrain.models.heads import check_heads
from seqtrain.models.padding import padding_mask
from seqtrain.models.positions import sinusoids
from seqtrain.models.translator.layers import CausalSelfAttention, CrossAttention, FeedForward, KeysValues
from seqtrain.models.translator.losses import Latency
from seqtrain.models.translator.policy import Policy, Progress


class Source(NamedTuple):
    """The source so far, encoded. Each list has an entry for each layer."""

    labels: Tensor
    encoder_past: list[KeysValues]
    memory: list[KeysValues]
    stop_keys: list[Tensor]


class Written(NamedTuple):
    """The decoder's state after the labels written so far."""

    labels: Tensor
    """(B, 1 + written): the end label, then those written."""
    past: list[KeysValues] | None
    stops: Tensor
    """(B, deciding layers, monotonic heads): the position where each head last stopped."""

    @property
    def reach(self) -> Tensor:
        """(B,): the furthest position that was needed. If that is past the source so far, the state is void."""
        return self.stops.amax((1, 2))

    def followed_by(self, labels: Tensor) -> "Written":
        return self._replace(labels=torch.cat([self.labels, labels[:, None]], dim=1))


class EncoderLayer(nn.Module):
    def __init__(self, dim: int, heads: int, feed_forward_dim: int, dropout: float) -> None:
        super().__init__()
        self.self_attention = CausalSelfAttention(dim, heads, dropout)
        self.feed_forward = FeedForward(dim, feed_forward_dim, dropout)


class DecoderLayer(EncoderLayer):
    def __init__(self, dim: int, heads: int, feed_forward_dim: int, dropout: float, window: int | None) -> None:
        super().__init__(dim, heads, feed_forward_dim, dropout)
        self.cross_attention = CrossAttention(dim, heads, dropout, window)


class MonotonicTransformer(nn.Module):
    """Labels are 0 to `vocab_size` - 1 in both languages. The label `vocab_size` ends a sentence and pads it.

    Each mapping holds the keyword arguments of the part in its annotation.
    """

    ends_word: Tensor
    """Whether each label completes a word. A new model takes this from its tokenizer."""

    def __init__(
        self,
        vocab_size: int,
        *,
        dim: int,
        heads: int,
        feed_forward_dim: int,
        encoder_layers: int,
        decoder_layers: int,
        dropout: float = 0.1,
        label_smoothing: float = 0.1,
        consistency_weight: float = 0.0,
        policy: Annotated[Mapping[str, Any], Policy] | None = None,
        latency: Annotated[Mapping[str, Any], Latency] | None = None,
    ) -> None:
        super().__init__()
        check_heads(dim, heads)
        check_counts(feed_forward_dim=feed_forward_dim, encoder_layers=encoder_layers, decoder_layers=decoder_layers)
        check_rates(label_smoothing=label_smoothing)
        if not consistency_weight >= 0:
            raise ValueError(f"consistency_weight cannot be negative ({consistency_weight})")
        self.end, self.dim = vocab_size, dim
        self.label_smoothing, self.consistency_weight = label_smoothing, consistency_weight
        self.latency = Latency(**latency or {})
        self.policy = Policy(dim, decoder_layers, heads, **policy or {})
        self.embedding = nn.Embedding(padded_classes(vocab_size), dim)
        nn.init.normal_(self.embedding.weight, std=dim**-0.5)
        self.dropout = nn.Dropout(dropout)
        sizes = (dim, heads, feed_forward_dim, dropout)
        self.encoder: Any = nn.ModuleList(EncoderLayer(*sizes) for _ in range(encoder_layers))
        self.decoder: Any = nn.ModuleList(DecoderLayer(*sizes, self.policy.window) for _ in range(decoder_layers))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.register_buffer("ends_word", torch.zeros(vocab_size + 1, dtype=torch.bool))

    def forward(self, source: Tensor, target: Tensor, target_lengths: Tensor) -> dict[str, Tensor]:
        """Costs summed over the batch, of which `loss` is to be minimised. The lengths count the end label."""
        consistency_weight = self.consistency_weight if self.training else 0.0
        if consistency_weight:
            source, target, target_lengths = (torch.cat([x, x]) for x in (source, target, target_lengths))
        logits, delays = self.force(source, target)
        real = ~padding_mask(target_lengths, target.shape[1])
        nll, loss = cross_entropies(logits, target, real, self.label_smoothing, consistency_weight)
        costs = {"loss": loss, "nll": nll}
        if self.policy.is_learned:
            lags, weighted = self.latency.costs(delays, self._ends_unit(target), self._ends_unit(source).sum(1))
            costs |= {"loss": loss + weighted, **lags}
        return {name: cost / 2 for name, cost in costs.items()} if consistency_weight else costs

    def force(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The logits at every position of a given target, and each head's delay there: (B, heads, T), in units."""
        previous = F.pad(target[:, :-1], (1, 0), value=self.end)
        progress = self._progress(source, self._ends_unit(previous).cumsum(1))
        delays = []

        def stop(_: int, energy: Tensor) -> Tensor:
            if not self.policy.is_learned:
                positions = self.policy.first_stops(energy)
                delays.append(progress.read[:, None].gather(-1, positions))
                return positions
            attended, expected = self.policy.alignment(energy)
            delays.append((expected * progress.read[:, None, None]).sum(-1))
            return attended

        logits, _ = self._decode(self.read(source), previous, None, progress, stop)
        return logits, torch.cat(delays, dim=1)

    def read(self, labels: Tensor, before: Source | None = None) -> Source:
        """Encode (B, S) labels, which follow those of `before`."""
        x = self._embed(labels, 0 if before is None else before.labels.shape[1])
        past = []
        for index, layer in enumerate(self.encoder):
            x, seen = layer.self_attention(x, before and before.encoder_past[index])
            x = layer.feed_forward(x)
            past.append(seen)
        x = self.encoder_norm(x)
        memory = [layer.cross_attention.remember(x) for layer in self.decoder]
        stop_keys = [energy.keys(x) for energy in self.policy.energies]  # type: ignore[operator]
        if before is None:
            return Source(labels, past, memory, stop_keys)
        return Source(
            torch.cat([before.labels, labels], dim=1),
            past,
            [new.after(old) for old, new in zip(before.memory, memory, strict=True)],
            [torch.cat(pair, dim=2) for pair in zip(before.stop_keys, stop_keys, strict=True)],
        )

    def start(self, batch_size: int) -> Written:
        labels = torch.full((batch_size, 1), self.end, device=self.ends_word.device)
        return Written(labels, None, labels.new_zeros(batch_size, self.policy.deciding_layers, 1))

    def step(self, source: Source, written: Written, threshold: float = 0.5) -> tuple[Tensor, Written]:
        """Move the heads on, and return the logits of the next label with the state to which it must be added."""
        progress = self._progress(source.labels, self._ends_unit(written.labels).sum(1, keepdim=True))
        stops = []

        def stop(layer: int, energy: Tensor) -> Tensor:
            stops.append(self.policy.first_stops(energy, written.stops[:, layer, :, None], threshold))
            return stops[-1]

        logits, past = self._decode(source, written.labels[:, -1:], written.past, progress, stop)
        return logits[:, 0, : self.end + 1], Written(written.labels, past, torch.stack(stops, dim=1)[..., 0])

    def _decode(
        self,
        source: Source,
        labels: Tensor,
        past: list[KeysValues] | None,
        progress: Progress,
        stop: Callable[[int, Tensor], Tensor],
    ) -> tuple[Tensor, list[KeysValues]]:
        """`stop` turns a deciding layer's energies into the stops that it and any layers that follow it attend from."""
        x = self._embed(labels, past[0].keys.shape[2] if past else 0)
        new_past = []
        for index, layer in enumerate(self.decoder):
            x, seen = layer.self_attention(x, past and past[index])
            normalized = layer.cross_attention.norm(x)
            if index < self.policy.deciding_layers:
                stops = stop(index, self.policy.energy(index, normalized, source.stop_keys, progress))
            x = layer.feed_forward(layer.cross_attention(x, normalized, source.memory[index], stops))
            new_past.append(seen)
        return F.linear(self.decoder_norm(x), self.embedding.weight), new_past

    def _embed(self, labels: Tensor, first: int) -> Tensor:
        positions = torch.arange(first, first + labels.shape[1], device=labels.device)
        return self.dropout(sinusoids(positions, self.dim).add(self.embedding(labels), alpha=self.dim**0.5))

    def _ends_unit(self, labels: Tensor) -> Tensor:
        return self.ends_word[labels] if self.policy.unit == "word" else labels != self.end

    def _progress(self, source: Tensor, written: Tensor) -> Progress:
        return self.policy.progress(self._ends_unit(source), source == self.end, written)
