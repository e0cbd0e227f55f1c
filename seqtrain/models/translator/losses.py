"""What a translator pays for its latency. Each cost is a sum over the batch's target positions."""

from dataclasses import dataclass, fields

from torch import Tensor


@dataclass(frozen=True)
class Latency:
    """The `model.latency` settings. See `conf/model/translator.yaml`."""

    dal_weight: float = 0.0
    mean_weight: float = 0.0
    variance_weight: float = 0.0
    free_lag: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            if not (value := getattr(self, field.name)) >= 0:
                raise ValueError(f"latency.{field.name} cannot be negative ({value})")

    def costs(self, delays: Tensor, ends_unit: Tensor, source_units: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Each measure, and their weighted sum.

        Args:
            delays: (B, heads, T), the source units that each head expects to have read at each target position.
            ends_unit: (B, T), true at the positions that complete a target unit. Only these count.
            source_units: (B,).
        """
        units = ends_unit.sum(1)
        even_pace = (ends_unit.cumsum(1) - ends_unit.long()) * (source_units / units.clamp(min=1))[:, None]
        lags = delays.amax(1) - even_pace  # the furthest head sets what is read
        # DAL charges each unit at least the lag of the one before it (Arivazhagan et al., 2019).
        dal, mean = (lags.cummax(1).values * ends_unit).sum(1), (lags * ends_unit).sum(1)
        variance = (delays.var(1, correction=0) * ends_unit).sum()
        free = self.free_lag * units
        weighted = self.dal_weight * (dal - free).relu() + self.mean_weight * (mean - free).relu()
        costs = {"dal": dal.sum(), "mean_lag": mean.sum(), "head_variance": variance}
        return costs, weighted.sum() + self.variance_weight * variance
