"""When a translator stops reading and writes: by a fixed rule, or as monotonic heads learn to (Ma et al., 2020)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqtrain.models.checks import check_counts, check_rates
from seqtrain.models.heads import split_heads
from seqtrain.ops import monotonic_alignment

_FIXED, _LEARNED = ("offline", "wait_k"), ("hard", "lookback", "chunkwise")


class Progress(NamedTuple):
    """How far each source and target position lies, in the policy's unit."""

    read: Tensor
    """(B, S): the units that must be read to see a position."""
    lead: Tensor
    """(B, 1, T, S): the same, less the units that were written before a target position."""
    forced: Tensor
    """(B, 1, 1, S): an energy of +inf where a head must stop, -inf where it cannot, and otherwise 0."""


def units_read(ends_unit: Tensor, ends_source: Tensor) -> Tensor:
    """From (B, S) flags, how many units must be read to see each position. The source's end costs none."""
    return ends_unit.cumsum(1) + ~(ends_unit | ends_source)


class StopEnergy(nn.Module):
    """One layer's energy of stopping: query . key + slope * lead + bias."""

    def __init__(self, dim: int, heads: int, bias: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.slope = nn.Parameter(torch.zeros(heads, 1, 1))
        self.bias = nn.Parameter(torch.full((heads, 1, 1), float(bias)))

    def keys(self, encoded: Tensor) -> Tensor:
        return split_heads(self.key(encoded), self.heads)

    def forward(self, x: Tensor, keys: Tensor, progress: Progress) -> Tensor:
        prior = torch.addcmul(self.bias, self.slope, progress.lead)
        return prior.add(split_heads(self.query(x), self.heads) @ keys.mT, alpha=keys.shape[-1] ** -0.5)


class Policy(nn.Module):
    """The `model.policy` settings. See `conf/model/translator.yaml`."""

    _warming_up: Tensor

    def __init__(
        self,
        dim: int,
        layers: int,
        attention_heads: int,
        *,
        kind: str = "lookback",
        unit: str = "word",
        stride: int = 1,
        k: int | None = None,
        chunk_size: int | None = None,
        heads: int | None = None,
        shared: bool = False,
        noise: float = 0.0,
        energy_bias: float = -1.5,
        temperature: float = 1.0,
        sample: bool = True,
        warmup_share: float = 0.0,
    ) -> None:
        super().__init__()
        heads = attention_heads if heads is None else heads
        if kind not in _FIXED + _LEARNED:
            raise ValueError(f"policy.kind must be one of {', '.join(_FIXED + _LEARNED)}, not {kind!r}")
        if unit not in ("word", "piece"):
            raise ValueError(f"policy.unit must be word or piece, not {unit!r}")
        for name, value, owner in (("k", k, "wait_k"), ("chunk_size", chunk_size, "chunkwise")):
            if value is not None and kind != owner:
                raise ValueError(f"policy.{name} is for policy.kind={owner}, but the kind is {kind}")
        k, chunk_size = 3 if k is None else k, 4 if chunk_size is None else chunk_size
        check_counts(**{"policy.stride": stride, "policy.k": k, "policy.chunk_size": chunk_size, "policy.heads": heads})
        if attention_heads % heads:
            raise ValueError(f"policy.heads ({heads}) must divide the model's heads ({attention_heads})")
        if not temperature > 0 or not noise >= 0:
            raise ValueError(
                f"policy.temperature ({temperature}) must be positive, and policy.noise ({noise}) not negative"
            )
        check_rates(**{"policy.warmup_share": warmup_share})
        self.energy_bias, self.warmup_share = float(energy_bias), warmup_share
        self.kind, self.unit, self.stride, self.k = kind, unit, stride, k
        self.noise, self.temperature, self.sample = noise, temperature, sample
        self.is_learned = kind in _LEARNED
        self.window = {"hard": 1, "chunkwise": chunk_size}.get(kind)
        self.deciding_layers = layers if self.is_learned and not shared else 1
        self.energies = nn.ModuleList(
            StopEnergy(dim, heads, energy_bias) for _ in range(self.deciding_layers * self.is_learned)
        )

        self.register_buffer("_warming_up", torch.tensor(False), persistent=False)  # a CUDA graph sees it change

    def set_training_progress(self, share: float) -> None:
        """During `warmup_share` of training, heads stop at random. A policy that learned before its decoder could use
        distant words would never find that they are worth waiting for.
        """
        self._warming_up.fill_(share < self.warmup_share)

    def progress(self, ends_unit: Tensor, ends_source: Tensor, written: Tensor) -> Progress:
        """The first two are (B, S) flags. `written` is (B, T), the units completed before each target position."""
        read = units_read(ends_unit, ends_source)
        free = ends_unit & (read % self.stride == 0)
        forced = torch.where(ends_source, torch.inf, torch.where(free, 0.0, -torch.inf))
        return Progress(read, (read[:, None] - written[:, :, None])[:, None].float(), forced[:, None, None])

    def energy(self, layer: int, x: Tensor, keys: list[Tensor], progress: Progress) -> Tensor:
        """(B, heads, T, S) logits of stopping, in float32 or wider."""
        if self.is_learned:
            energy = self.energies[layer](x, keys[layer], progress)
            if self.training and self.warmup_share:
                energy = torch.where(self._warming_up, self.energy_bias, energy)
            return energy + progress.forced
        return progress.forced + torch.where(progress.lead >= (self.k if self.kind == "wait_k" else torch.inf), 1, -1)

    def first_stops(self, energy: Tensor, start: Tensor | None = None, threshold: float = 0.5) -> Tensor:
        """(B, heads, T): the first position from `start` on that passes the threshold, or S if none does."""
        stops = (energy / self.temperature).sigmoid() > threshold if self.is_learned else energy > 0
        if start is not None:
            stops &= torch.arange(stops.shape[-1], device=stops.device) >= start[..., None]
        return (stops.cumsum(-1) == 0).sum(-1)

    def alignment(self, energy: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of each stop, (B, heads, T, S): those to attend with, and the expected ones."""
        if self.training and self.noise:
            energy = energy.add(torch.randn_like(energy), alpha=self.noise)
        p_choose = (energy if self.temperature == 1 else energy / self.temperature).sigmoid()
        if not self.training:
            return (decided := monotonic_alignment((p_choose > 0.5).to(p_choose))), decided
        expected = monotonic_alignment(p_choose)
        if not self.sample:
            return expected, expected
        # A trace of expected attention on unread words would tell the decoder what they are, at almost no cost in lag.
        # So it attends along one path drawn from the policy, and only the gradient goes through the expectation.
        drawn = monotonic_alignment(torch.bernoulli(p_choose.detach()))
        return expected + (drawn - expected.detach()), expected
