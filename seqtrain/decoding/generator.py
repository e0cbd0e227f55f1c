"""Text from a trained language model."""

import codecs
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from seqtrain.data.lossless_tokenizer import LosslessTokenizer, as_bytes
from seqtrain.decoding.sampling import Sampling
from seqtrain.models.sparse_transformer import SparseTransformer


class Generator:
    """A model with its tokenizer. Here and in each call, the options are those of `Sampling`."""

    def __init__(self, model: SparseTransformer, tokenizer: LosslessTokenizer, **options: Any) -> None:
        self.model, self.tokenizer, self.sampling = model, tokenizer, Sampling(**options)

    def generate(self, prompt: str | bytes = "", **options: Any) -> str:
        """What follows `prompt`, up to `max_tokens` or the end of the document."""
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: str | bytes = "", **options: Any) -> Iterator[str]:
        """The same, as each character is completed. Bytes that are not UTF-8 become U+FFFD."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        decoder.decode(as_bytes(prompt))  # which may end within a character
        sampling = dataclasses.replace(self.sampling, **options)
        labels = self._labels([self.tokenizer.boundary, *self.tokenizer.encode(prompt).tolist()], sampling)
        return filter(None, (decoder.decode(self.tokenizer.decode([label])) for label in labels))

    @torch.no_grad()
    def _labels(self, prompt: list[int], sampling: Sampling) -> Iterator[int]:
        context, device, generator = self.model.context, self.model.output.weight.device, sampling.new_generator()
        window, caches = torch.tensor([prompt[-context:]], device=device), self.model.new_caches()
        for _ in range(sampling.max_tokens):
            # A pattern counts from the window's start, so the window cannot slide. It begins again, half full.
            if window.shape[1] > context:
                window, caches = window[:, -max(1, context // 2) :], self.model.new_caches()
            label = sampling.draw(self.model(window, caches)[0, -1], generator)
            if label == self.tokenizer.boundary:
                return
            yield label
            window = torch.cat([window, window.new_full((1, 1), label)], dim=1)
