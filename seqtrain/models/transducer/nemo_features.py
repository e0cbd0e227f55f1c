"""The log-mel features on which NVIDIA's NeMo models are trained."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.functional import melscale_fbanks

from seqtrain.models.padding import padding_mask
from seqtrain.models.transducer.features import frame_sizes

_ENERGY_FLOOR = 2.0**-24
_DEVIATION_FLOOR = 1e-5


class NemoFilterbank(nn.Module):
    """Slaney's mel filters on centred Hann windows, with each bin normalised over its own utterance.

    A frame thus depends on the whole recording, so these features cannot be streamed.
    """

    window: Tensor
    mel_weights: Tensor

    def __init__(
        self,
        sample_rate: int = 16000,
        mel_bins: int = 80,
        window_ms: float = 25.0,
        hop_ms: float = 10.0,
        preemphasis: float = 0.97,
    ) -> None:
        super().__init__()
        self.sample_rate, self.mel_bins, self.preemphasis = sample_rate, mel_bins, preemphasis
        self.window_size, self.hop, self.fft_size = frame_sizes(sample_rate, window_ms, hop_ms)
        bins = self.fft_size // 2 + 1
        mel_weights = melscale_fbanks(bins, 0.0, sample_rate / 2, mel_bins, sample_rate, "slaney", "slaney")
        self.register_buffer("window", torch.hann_window(self.window_size, periodic=False), persistent=False)
        self.register_buffer("mel_weights", mel_weights, persistent=False)

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, samples) to normalised features (B, frames, mel_bins), and each item's number of frames."""
        frame_counts = (lengths // self.hop).clamp(min=1)
        with torch.autocast(audio.device.type, enabled=False):
            return self.from_energies(self._energies(audio, lengths), frame_counts), frame_counts

    def from_energies(self, energies: Tensor, frame_counts: Tensor) -> Tensor:
        """The mel filters' outputs (B, frames, mel_bins) as normalised features."""
        features = (energies + _ENERGY_FLOOR).log()
        padding, counts = padding_mask(frame_counts, features.shape[1])[:, :, None], frame_counts[:, None, None]
        mean = features.masked_fill(padding, 0.0).sum(dim=1, keepdim=True) / counts
        centred = (features - mean).masked_fill(padding, 0.0)
        variance = centred.square().sum(dim=1, keepdim=True) / (counts - 1).clamp(min=1)
        return centred / (variance.sqrt() + _DEVIATION_FLOOR)

    def _energies(self, audio: Tensor, lengths: Tensor) -> Tensor:
        emphasised = audio.sub(F.pad(audio[:, :-1], (1, 0)), alpha=self.preemphasis)
        emphasised = emphasised.masked_fill(padding_mask(lengths, audio.shape[1]), 0.0)
        spectrum = torch.stft(
            emphasised, self.fft_size, self.hop, self.window_size, self.window, pad_mode="constant", return_complex=True
        ).mT[:, : max(1, audio.shape[1] // self.hop)]
        return (spectrum.real.square() + spectrum.imag.square()) @ self.mel_weights

    def fit_normalization(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """There is nothing to learn from a corpus."""
