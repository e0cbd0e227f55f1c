"""Text from a trained language model."""

import codecs
from collections.abc import Iterator
from typing import Any

import torch

from seqtrain.data.lossless_tokenizer import LosslessTokenizer, as_bytes
from seqtrain.decoding.sampling import Sampling
from seqtrain.models.sparse_transformer import SparseTransformer


class Generator:
    """A model with its tokenizer. Here and in each call, the options are those of `Sampling`."""

    def __init__(self, model: SparseTransformer, tokenizer: LosslessTokenizer, **options: Any) -> None:
        self.model, self.tokenizer, self.sampling = model, tokenizer, Sampling().changed(options)

    def generate(self, prompt: str | bytes = "", **options: Any) -> str:
        """What follows `prompt`, up to `max_tokens` or the end of the document."""
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: str | bytes = "", **options: Any) -> Iterator[str]:
        """The same, as each character is completed. Bytes that are not UTF-8 become U+FFFD."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        decoder.decode(as_bytes(prompt))  # which may end within a character
        sampling = self.sampling.changed(options)
        # A piece holds the space before its word, so a final space is left for the first piece to spell.
        known = as_bytes(prompt).removesuffix(b" ") if self.tokenizer.has_pieces else as_bytes(prompt)
        pieces = self._pieces(known, as_bytes(prompt)[len(known) :], sampling)
        return filter(None, map(decoder.decode, pieces))

    @torch.inference_mode()
    def _pieces(self, known: bytes, lead: bytes, sampling: Sampling) -> Iterator[bytes]:
        """What follows `known` and `lead`, with which the first piece must begin."""
        prompt = [self.tokenizer.boundary, *self.tokenizer.encode(known).tolist()]
        context, device, generator = self.model.context, self.model.output.weight.device, sampling.new_generator()
        window, caches = torch.tensor([prompt[-context:]], device=device), self.model.new_caches()
        for _ in range(sampling.max_tokens):
            # A pattern counts from the window's start, so the window cannot slide. It begins again, half full.
            if window.shape[1] > context:
                window, caches = window[:, -max(1, context // 2) :], self.model.new_caches()
            logits = self.model(window, caches)[0, -1]
            if lead:
                fits = [self.tokenizer.decode([label]).startswith(lead) for label in range(len(logits))]
                logits = logits.where(torch.tensor(fits, device=device), -torch.inf)
            label = sampling.draw(logits, generator)
            if label == self.tokenizer.boundary:
                return
            yield self.tokenizer.decode([label])[len(lead) :]
            lead = b""
            window = torch.cat([window, window.new_full((1, 1), label)], dim=1)
