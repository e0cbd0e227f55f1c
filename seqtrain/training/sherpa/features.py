"""The features that sherpa-onnx computes, and the way from them to a model's own."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.functional import melscale_fbanks

from seqtrain.models.transducer.features import KaldiFilterbank
from seqtrain.models.transducer.nemo_features import NemoFilterbank
from seqtrain.training.settings import Settings

_FIXED = {"window_ms": 25, "hop_ms": 10, "preemphasis": 0.97}
_LOW_FREQ, _BELOW_NYQUIST = 20, 400
_FLOOR = torch.finfo(torch.float32).eps
# In Fourier bins. Filters any closer would fall between two bins, and hear little or nothing.
_FILTER_SPACING = 0.625
_FITTING_STEPS = 300


def unmet_settings(settings: Settings, sample_rate: int) -> list[str]:
    """Each of a model's `features` settings that sherpa-onnx cannot be told, with the value that it uses."""
    required = _FIXED | {"low_freq": _LOW_FREQ, "high_freq": -_BELOW_NYQUIST}
    if settings.get("high_freq", 0) > 0:
        required["high_freq"] = sample_rate / 2 - _BELOW_NYQUIST
    return [
        f"model.features.{name}={value:g} (this model has {settings[name]:g})"
        for name, value in required.items()
        if settings.get(name, value) != value
    ]


class RefittedFeatures(nn.Module):
    """A model's features, estimated from the log energies that sherpa-onnx gives to NeMo's models.

    Those come from Slaney's filters up to 400 Hz below the Nyquist frequency, and only their number can be chosen. We
    ask for many narrow ones, and add them up to the model's own.
    """

    mixture: Tensor

    def __init__(self, features: KaldiFilterbank | NemoFilterbank) -> None:
        super().__init__()
        self.features = features
        rate, bins = features.sample_rate, features.fft_size // 2 + 1
        top = rate / 2 - _BELOW_NYQUIST
        # Slaney's scale is linear up to 1 kHz, and this is `top` on it, in the units of that part.
        scaled_top = 1000 + 1800 * math.log(top / 1000, 6.4)
        self.input_bins = int(scaled_top / (_FILTER_SPACING * rate / features.fft_size)) - 1
        given = melscale_fbanks(bins, 0.0, top, self.input_bins, rate, "slaney", "slaney")
        wanted = F.pad(features.mel_weights, (0, 0, 0, bins - len(features.mel_weights)))
        self.register_buffer("mixture", _fit_mixture(given, wanted))

    def forward(self, log_energies: Tensor, frame_counts: Tensor) -> Tensor:
        """(B, frames, input_bins) to (B, frames, mel_bins)."""
        energies = log_energies.exp()
        # All that is known of an energy at the floor is that it lies below. A whole frame of them is silence.
        heard = energies > 1.001 * _FLOOR
        unheard = heard.to(energies.dtype).amax(dim=-1, keepdim=True) * (_FLOOR / 2)
        energies = torch.where(heard, energies, unheard) @ self.mixture
        if isinstance(self.features, NemoFilterbank):
            return self.features.from_energies(energies, frame_counts)
        return normalized(self.features, energies.clamp(min=_FLOOR).log())


def normalized(features: KaldiFilterbank, log_energies: Tensor) -> Tensor:
    return (log_energies - features.mean) / features.deviation


def _fit_mixture(given: Tensor, wanted: Tensor) -> Tensor:
    """Weights, none negative, that bring `given @ weights` close to `wanted`. Both are (Fourier bins, filters)."""
    areas = given.sum(dim=0)
    given = given / areas
    gram, overlap = given.T @ given, given.T @ wanted
    overlap[-1] += overlap.sum(dim=0) == 0  # a filter above all the given ones follows the highest
    weights = overlap
    for _ in range(_FITTING_STEPS):  # the multiplicative updates of Lee and Seung (2001)
        weights = weights * overlap / (gram @ weights).clamp(min=1e-30)
    weights = weights.masked_fill(weights < 1e-6 * weights.amax(dim=0), 0.0)  # denormal numbers are slow
    return weights * (wanted.sum(dim=0) / weights.sum(dim=0)) / areas[:, None]
