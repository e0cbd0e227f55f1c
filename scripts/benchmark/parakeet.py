"""A full fine-tuning step of Parakeet TDT 0.6B with random weights, beside the `transformers` model's own."""

from collections.abc import Callable, Iterator

import torch
from harness import Case, relative_error
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.training.loading import build_model
from seqtrain.training.pretrained.parakeet_config import model_settings
from seqtrain.training.pretrained.parakeet_weights import from_parakeet

EXTRACTOR = {"sampling_rate": 16000, "feature_size": 128, "win_length": 400, "hop_length": 160, "preemphasis": 0.97}
# Where v3 differs from their defaults. Without layerdrop, both models run every layer.
_ENCODER = {"num_mel_bins": 128, "attention_bias": False, "convolution_bias": False, "scale_input": False}
_ENCODER |= {"layerdrop": 0.0}
_CPU_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 128, "subsampling_conv_channels": 16}


class _Step:
    """The forward and backward pass under autocast, then clipping and fused AdamW."""

    def __init__(self, model: nn.Module, cost: Callable[[], Tensor], tokens: int) -> None:
        self.cost, self.tokens, self.parameters = cost, tokens, list(model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-5, fused=True)

    def loss(self) -> Tensor:
        with torch.autocast(self.parameters[0].device.type, torch.bfloat16, enabled=self.parameters[0].is_cuda):
            return self.cost() / self.tokens

    def __call__(self) -> list[Tensor]:
        (loss := self.loss()).backward()
        nn.utils.clip_grad_norm_(self.parameters, 5.0)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)  # so that the peak memory is counted above the gradients too
        return [loss.detach()]


def step_cases(device: torch.device) -> Iterator[Case]:
    from transformers import ParakeetForTDT, ParakeetTDTConfig

    on_gpu = device.type == "cuda"  # elsewhere, enough to show that the benchmark runs
    batch, seconds, labels = (16, 15, 60) if on_gpu else (2, 3, 8)
    config = ParakeetTDTConfig(encoder_config=_ENCODER if on_gpu else _ENCODER | _CPU_SIZES)
    with device:
        theirs = ParakeetForTDT(config)
        audio = 0.1 * torch.randn(batch, seconds * EXTRACTOR["sampling_rate"])
        targets = torch.randint(config.pad_token_id + 1, config.blank_token_id, (batch, labels))
        lengths, target_lengths = torch.full((batch,), audio.shape[1]), torch.full((batch,), labels)
    ours = build_model(model_settings(config.to_dict(), EXTRACTOR), config.blank_token_id).to(device)
    ours.load_state_dict(from_parakeet(theirs.state_dict()))

    # Their processor would compute the features in a loader, so only our step is charged for them.
    features, _ = ours.features(audio, lengths)
    inputs = {"input_features": features, "attention_mask": torch.ones_like(features[:, :, 0], dtype=torch.bool)}
    inputs |= {"labels": targets, "decoder_input_ids": F.pad(targets, (1, 0), value=config.blank_token_id)}
    tokens = batch * (labels + 1)
    our_step = _Step(ours, lambda: ours(audio, lengths, targets, target_lengths)["loss"], tokens)
    # Their loss is the mean over utterances of the cost of a label.
    their_step = _Step(theirs, lambda: theirs(**inputs).loss * batch * labels, tokens)

    @torch.no_grad()
    def error() -> float:
        """Of our encoder's output, and of our loss as it is timed, against theirs in float32."""
        expected = theirs.eval()(**inputs)
        actual = [ours.eval().encode(audio, lengths)[0], our_step.loss()]
        ours.train()
        theirs.train()
        return relative_error(actual, [expected.last_hidden_state, expected.loss * batch * labels / tokens])

    yield Case(f"{batch} x {seconds} s, {labels} labels", our_step, error, 1e-2, {"transformers": their_step})
