"""Beam search, translation and generation with random weights, beside torchaudio's and `transformers`' decoders."""

from typing import Any

import torch
from greedy import Models
from harness import Race
from torch import Tensor, nn
from torchaudio.models import RNNTBeamSearch

from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.decoding import transducer_beam, translation_search
from seqtrain.decoding.generator import Generator
from seqtrain.models.sparse_transformer import SparseTransformer
from seqtrain.models.transducer import Transducer
from seqtrain.models.translator import MonotonicTransformer

_DIM, _HEADS, _LAYERS, _PIECES = 192, 3, 3, 3001


class _TorchaudioModel(nn.Module):
    """Our predictor and joint, as `RNNTBeamSearch` calls them. In its states, the batch comes first."""

    def __init__(self, model: Transducer) -> None:
        super().__init__()
        self.model = model

    def transcribe(self, encoded: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.joint.encoder_projection(encoded), lengths

    def predict(self, labels: Tensor, lengths: Tensor, state: Any) -> tuple[Tensor, Tensor, Any]:
        output, state = self.model.predictor.step(labels[:, 0], state and [x.transpose(0, 1) for x in state[0]])
        return self.model.joint.predictor_projection(output)[:, None], lengths, [[x.transpose(0, 1) for x in state]]

    def join(self, encoded: Tensor, _: Tensor, predicted: Tensor, __: Tensor) -> tuple[Tensor, None, None]:
        return self.model.joint(encoded[:, :, None], predicted[:, None])[0], None, None


@torch.no_grad()
def transducer_beam_race(device: torch.device, batch: int, frames: int, beam_size: int) -> Race:
    models = Models(device, False, batch, frames)
    for parameter in models.ours.joint.output.parameters():
        parameter *= 30  # as sure of itself as a trained model
    theirs = RNNTBeamSearch(_TorchaudioModel(models.ours), models.ours.blank, step_max_tokens=10)
    items = [(item[:count], count) for item, count in zip(models.encoded, models.counts, strict=True)]
    return Race(
        f"{batch} x {frames} frames, beam {beam_size}",
        lambda: transducer_beam.beam_search(models.ours, models.encoded, models.counts, beam_size),
        {"torchaudio": torch.no_grad()(lambda: [theirs(*item, beam_size) for item in items])},
    )


@torch.no_grad()
def translation_race(device: torch.device, batch: int, length: int, beam_size: int) -> Race:
    """Neither model ends by itself: ours runs to its limit, and theirs is held to the same length."""
    from transformers import MarianConfig, MarianMTModel

    sizes = {"layers": _LAYERS, "attention_heads": _HEADS, "ffn_dim": 4 * _DIM}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = MarianConfig(vocab_size=_PIECES + 1, d_model=_DIM, pad_token_id=1, decoder_start_token_id=1, **sizes)
    theirs = MarianMTModel(config).eval().to(device)
    layers = {"encoder_layers": _LAYERS, "decoder_layers": _LAYERS, "policy": {"kind": "offline"}}
    model = MonotonicTransformer(_PIECES, dim=_DIM, heads=_HEADS, feed_forward_dim=4 * _DIM, **layers).eval().to(device)
    model.embedding.weight[model.end] = 0
    source = torch.randint(2, _PIECES, (batch, length), device=device)
    source[:, -1] = model.end

    @torch.no_grad()
    def ours() -> list[list[translation_search.Piece]]:
        if beam_size > 1:
            return translation_search.beam_search(model, model.read(source), beam_size, 1.0)
        search = translation_search.GreedySearch(model, batch, 0.5)
        search.advance(model.read(source))
        return search.pieces

    steps = max(map(len, ours())) + 1
    options = {"num_beams": beam_size, "min_new_tokens": steps - 1, "max_new_tokens": steps}
    return Race(
        f"{batch} x {length} -> {steps} pieces, beam {beam_size}",
        ours,
        {"transformers' Marian": lambda: theirs.generate(source, attention_mask=torch.ones_like(source), **options)},
    )


@torch.no_grad()
def generation_race(device: torch.device, prompt_length: int, tokens: int) -> Race:
    """Both models are dense, so that the decoders are what differs."""
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer, context = LosslessTokenizer(), prompt_length + tokens + 1
    sizes = {"dim": _DIM, "heads": _HEADS, "layers": _LAYERS, "context": context, "feed_forward": {"density": 1}}
    model = SparseTransformer(len(tokenizer), **sizes).eval().to(device)
    model.output.weight[model.boundary] = 0  # never among the likeliest, so the text goes on
    generator = Generator(model, tokenizer, max_tokens=tokens, top_k=40)
    sizes = {"n_embd": _DIM, "n_head": _HEADS, "n_layer": _LAYERS, "n_positions": context}
    config = GPT2Config(vocab_size=len(tokenizer) + 1, bos_token_id=None, eos_token_id=None, **sizes)
    theirs, prompt = GPT2LMHeadModel(config).eval().to(device), torch.randint(256, (1, prompt_length))
    text, labels = bytes(prompt[0].tolist()), prompt.to(device)
    options = {"attention_mask": torch.ones_like(labels), "do_sample": True, "top_k": 40, "max_new_tokens": tokens}
    return Race(
        f"{prompt_length} -> {tokens} bytes",
        lambda: generator.generate(text),
        {"transformers' GPT-2": lambda: theirs.generate(labels, **options)},
    )
