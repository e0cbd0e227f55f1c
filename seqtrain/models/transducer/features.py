"""Log-mel features, computed for a whole batch on the model's device."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torchaudio.compliance.kaldi import get_mel_banks

from seqtrain.models.padding import padding_mask


def frame_sizes(sample_rate: int, window_ms: float, hop_ms: float) -> tuple[int, int, int]:
    """The window, the hop and the Fourier transform, in samples."""
    window_size, hop = int(sample_rate * window_ms / 1000), int(sample_rate * hop_ms / 1000)
    if not 0 < hop <= window_size:
        raise ValueError(f"hop_ms ({hop_ms}) must span at least a sample and at most window_ms ({window_ms})")
    return window_size, hop, 1 << (window_size - 1).bit_length()


class KaldiFilterbank(nn.Module):
    """Kaldi's filterbanks with `dither=0` and `snip_edges=false`, then a fixed mean and deviation per bin.

    A frame depends on its own samples alone, so the features can be streamed. The defaults are sherpa-onnx's.
    A `high_freq` that is not positive counts down from the Nyquist frequency.
    """

    window: Tensor
    mel_weights: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        sample_rate: int = 16000,
        mel_bins: int = 80,
        window_ms: float = 25.0,
        hop_ms: float = 10.0,
        low_freq: float = 20.0,
        high_freq: float = -400.0,
        preemphasis: float = 0.97,
    ) -> None:
        super().__init__()
        self.sample_rate, self.mel_bins, self.preemphasis = sample_rate, mel_bins, preemphasis
        self.window_size, self.hop, self.fft_size = frame_sizes(sample_rate, window_ms, hop_ms)
        mel_weights, _ = get_mel_banks(
            mel_bins, self.fft_size, sample_rate, low_freq, high_freq, vtln_low=0, vtln_high=0, vtln_warp_factor=1
        )
        povey_window = torch.hann_window(self.window_size, periodic=False) ** 0.85
        self.register_buffer("window", povey_window, persistent=False)
        self.register_buffer("mel_weights", mel_weights.T.contiguous(), persistent=False)
        self.register_buffer("mean", torch.zeros(mel_bins))
        self.register_buffer("deviation", torch.ones(mel_bins))

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, samples) to normalised features (B, frames, mel_bins), and each item's number of frames."""
        features, frame_counts = self.log_mel(audio, lengths)
        return (features - self.mean) / self.deviation, frame_counts

    def log_mel(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        # bfloat16 would bury the quiet bins under the rounding of the loud ones.
        with torch.autocast(audio.device.type, enabled=False):
            frames = self._cut_frames(audio, lengths)
            frames = frames - frames.mean(dim=-1, keepdim=True)
            previous = torch.cat([frames[..., :1], frames[..., :-1]], dim=-1)
            frames = frames.sub(previous, alpha=self.preemphasis) * self.window
            spectrum = torch.fft.rfft(frames, n=self.fft_size)[..., :-1]  # Kaldi leaves out the Nyquist bin
            energies = (spectrum.real.square() + spectrum.imag.square()) @ self.mel_weights
            features = energies.clamp(min=torch.finfo(torch.float32).eps).log()
        return features, ((lengths + self.hop // 2) // self.hop).clamp(min=1)

    def _cut_frames(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Centre a frame on each hop, mirroring every utterance at its own ends so that no padding is read."""
        frame_count = max(1, (audio.shape[1] + self.hop // 2) // self.hop)
        first = self.hop // 2 - self.window_size // 2
        end = first + (frame_count - 1) * self.hop + self.window_size
        period = 2 * lengths.clamp(min=1)[:, None]
        positions = torch.arange(first, end, device=audio.device) % period
        positions = torch.minimum(positions, period - 1 - positions)
        return audio.gather(1, positions).unfold(1, self.window_size, self.hop)

    @torch.no_grad()
    def fit_normalization(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Set each bin's mean and deviation from batches of (audio, lengths)."""
        frames = []
        for audio, lengths in batches:
            features, frame_counts = self.log_mel(audio, lengths)
            frames.append(features[~padding_mask(frame_counts, features.shape[1])])
        deviation, mean = torch.std_mean(torch.cat(frames), dim=0, correction=0)
        self.mean.copy_(mean)
        # Bins above a narrow-band corpus's cut-off barely vary, and must not blow up on other audio.
        self.deviation.copy_(deviation.clamp(min=1.0))
