"""The transducer (Graves, 2012), optionally with token durations (Xu et al., 2023)."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.transducer.chunks import Chunks
from seqtrain.models.transducer.conformer import ConformerEncoder
from seqtrain.models.transducer.ctc import ctc_costs
from seqtrain.models.transducer.features import KaldiFilterbank
from seqtrain.models.transducer.joint import Joint
from seqtrain.models.transducer.nemo_features import NemoFilterbank
from seqtrain.models.transducer.predictor import PredictorState, build_predictor
from seqtrain.models.transducer.spec_augment import SpecAugment

_FEATURES_CANNOT_STREAM = (
    "this model cannot stream, as its features are normalised over the whole recording: give it whole files, "
    "or train another with model.streaming=true"
)
_ENCODER_CANNOT_STREAM = (
    "this model cannot stream, as its encoder looks ahead: give it whole files, fine-tune it with "
    "finetune=streaming, or train another with model.streaming=true"
)


def _build_features(*, kind: str = "kaldi", **settings: Any) -> KaldiFilterbank | NemoFilterbank:
    if kind == "kaldi":
        return KaldiFilterbank(**settings)
    if kind == "nemo":
        return NemoFilterbank(**settings)
    raise ValueError(f"the features' kind must be kaldi or nemo, not {kind!r}")


def _sum_of_possible(costs: Tensor) -> Tensor:
    return costs.masked_fill(costs == torch.inf, 0.0).sum()


class Transducer(nn.Module):
    """Audio to label probabilities. Labels are 0 to `vocab_size` - 1, and the blank is `vocab_size`.

    Each mapping holds the keyword arguments of the part in its annotation. `chunks` applies only with `streaming`.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        features: Annotated[Mapping[str, Any], KaldiFilterbank],
        encoder: Annotated[Mapping[str, Any], ConformerEncoder],
        predictor: Annotated[Mapping[str, Any], build_predictor],
        joint: Annotated[Mapping[str, Any], Joint],
        spec_augment: Annotated[Mapping[str, Any], SpecAugment] | None = None,
        streaming: bool = False,
        chunks: Annotated[Mapping[str, Any], Chunks] | None = None,
        ctc_weight: float = 0.0,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
    ) -> None:
        super().__init__()
        if min(ctc_weight, fastemit_lambda, delay_penalty) < 0:
            raise ValueError("ctc_weight, fastemit_lambda and delay_penalty cannot be negative")
        self.blank = vocab_size
        self.ctc_weight, self.fastemit_lambda, self.delay_penalty = ctc_weight, fastemit_lambda, delay_penalty
        self.features = _build_features(**features)
        self.spec_augment = SpecAugment(**spec_augment) if spec_augment else nn.Identity()
        if not isinstance(streaming, bool):
            raise ValueError(f"streaming must be true or false, not {streaming!r}")
        if streaming and isinstance(self.features, NemoFilterbank):
            raise ValueError(_FEATURES_CANNOT_STREAM)
        frame_ms = 1000 * encoder.get("subsampling", 4) * self.features.hop / self.sample_rate
        self.chunks = Chunks(frame_ms, **(chunks or {})) if streaming else None
        left_context = self.chunks.left_context if self.chunks else None
        self.encoder = ConformerEncoder(self.features.mel_bins, left_context, **encoder)
        self.predictor = build_predictor(self.blank, **predictor)
        self.joint = Joint(self.encoder.dim, self.predictor.output_dim, self.blank, **joint)
        self.ctc_output = nn.Linear(self.encoder.dim, vocab_size + 1) if ctc_weight else None
        self.encoder_cache: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        """Answers for `encode` while the encoder is frozen."""

    @property
    def sample_rate(self) -> int:
        return self.features.sample_rate

    @property
    def frame_seconds(self) -> float:
        """The time between two encoder frames."""
        return self.encoder.stride * self.features.hop / self.sample_rate

    @property
    def look_ahead(self) -> int:
        """The samples past a chunk's end that its last feature covers. Subsampling adds none."""
        window, hop = self.features.window_size, self.features.hop
        return hop // 2 - window // 2 + window - hop

    def compile_training(self) -> None:
        """Fuse the encoder's elementwise work in training mode. One compilation serves all layers and shapes."""
        self.encoder.compiles_training = True

    def streaming_chunks(self) -> Chunks:
        """`chunks`, or an error that says why the model has none."""
        if self.chunks is None:
            is_nemo = isinstance(self.features, NemoFilterbank)
            raise ValueError(_FEATURES_CANNOT_STREAM if is_nemo else _ENCODER_CANNOT_STREAM)
        return self.chunks

    def encode(self, audio: Tensor, lengths: Tensor, chunk_ms: int | None = None) -> tuple[Tensor, Tensor]:
        """(B, samples) to (B, T, dim), and each item's number of frames.

        With `chunk_ms`, the result is that of streaming in such chunks. Without, the encoder has the full context,
        except that a streaming model in training draws a size.
        """
        chunk: int | Tensor | None = None
        if chunk_ms is not None:
            chunk = self.streaming_chunks().frames(chunk_ms)
        elif self.chunks and self.training:
            chunk = self.chunks.draw()
        elif self.encoder_cache:
            return self.encoder_cache(audio, lengths)
        features, frame_counts = self.features(audio, lengths)
        return self.encoder(self.spec_augment(features), frame_counts, chunk)

    def predict(self, labels: Tensor, state: PredictorState | None = None) -> tuple[Tensor, PredictorState]:
        """The joint's input after each of the labels (B, U), and the state from which to go on."""
        predicted, state = self.predictor(labels, state)
        return self.joint.predictor_projection(predicted), state

    def forward(self, audio: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> dict[str, Tensor]:
        """Costs summed over the batch: `loss`, to be minimised, and its terms if it has several.

        An utterance too short for its transcript, which TDT and CTC can meet, adds nothing to that term.
        """
        return self.costs(*self.encode(audio, lengths), targets, target_lengths)

    def costs(
        self, encoded: Tensor, frame_counts: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> dict[str, Tensor]:
        """As `forward`, given the output of `encode`."""
        costs = self.joint.costs(
            *self._joint_inputs(encoded, targets),
            targets,
            frame_counts,
            target_lengths,
            fastemit_lambda=self.fastemit_lambda,
            delay_penalty=self.delay_penalty,
        )
        transducer = _sum_of_possible(costs)
        if self.ctc_output is None:
            return {"loss": transducer}
        log_probs = self.ctc_output(encoded).float().log_softmax(dim=-1)
        ctc = _sum_of_possible(ctc_costs(log_probs, targets, frame_counts, target_lengths))
        return {"loss": transducer + self.ctc_weight * ctc, "transducer": transducer, "ctc": ctc}

    def align(self, audio: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
        """Forced alignment: each label's encoder frame, (B, U); -1 on padding and where there is no path."""
        encoded, frame_counts = self.encode(audio, lengths)
        return self.joint.align(*self._joint_inputs(encoded, targets), targets, frame_counts, target_lengths)

    def _joint_inputs(self, encoded: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        predicted, _ = self.predict(F.pad(targets, (1, 0), value=self.blank))
        return self.joint.encoder_projection(encoded), predicted
