"""The data of a language model's run."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from seqtrain.data.documents import documents_in
from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.data.module import DataModule
from seqtrain.data.sampler import LengthBatchSampler
from seqtrain.data.sets import consecutive_ranges, named_sets
from seqtrain.data.sources import Sets
from seqtrain.data.spans import Span, find_spans, portion, spread_excerpts, total_size
from seqtrain.data.token_cache import cached_labels
from seqtrain.data.windows import JoinedWindows, RandomWindows, ScoringWindows, WindowBatch, fill_batches

log = logging.getLogger(__name__)

_SAMPLE_PARTS, _SAMPLE_PART_BYTES = 128, 1 << 16


class TextData(DataModule):
    """Holds no split in memory. See `conf/data/text.yaml`."""

    def __init__(
        self,
        *,
        train: Sets | None = None,
        val: Sets | None = None,
        test: Sets | None = None,
        weights: Mapping[str, float] | None = None,
        val_share: float = 0.1,
        test_share: float = 0.0,
        field: str = "text",
        raw: bool = False,
        batch_tokens: int = 16384,
        overlap: float = 0.5,
        cache_dir: str | None = None,
        workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(workers, weights)
        for name, share in {"val_share": val_share, "test_share": test_share, "overlap": overlap}.items():
            if not 0 <= share < 1:
                raise InputError(f"data.{name} must be at least 0 and under 1, not {share}")
        self.field, self.batch_tokens, self.overlap, self.seed = field, batch_tokens, overlap, seed
        self.cache_dir = cache_dir
        self._set_spans = {
            split: {name: find_spans(part, raw=raw) for name, part in named_sets(sets).items()}
            for split, sets in {"val": val, "test": test}.items()
            if sets
        }
        held_out = [span for sets in self._set_spans.values() for spans in sets.values() for span in spans]
        for name, sources in named_sets(train or {}).items():
            spans = find_spans(sources, held_out, raw=raw)
            parts = _hold_out(spans, 0 if val else val_share, 0 if test else test_share)
            for split, part in parts.items():
                self._set_spans.setdefault(split, {})[name] = part
        self.spans = {
            split: list(itertools.chain(*self._set_spans[split].values()))
            for split in ("train", "val", "test")
            if split in self._set_spans
        }
        for split, spans in self.spans.items():
            log.info(f"{split}: {total_size(spans):,} bytes of {len(spans):,} file(s)")

    @property
    def splits(self) -> list[str]:
        return list(self.spans)

    def training_texts(self) -> Iterator[bytes]:
        """All of a small training set, and evenly spaced parts of a large one."""
        for span, content in spread_excerpts(self.spans["train"], _SAMPLE_PARTS, _SAMPLE_PART_BYTES):
            yield from itertools.chain.from_iterable(documents_in(span, [content], self.field))

    def measure(self, batch: WindowBatch) -> tuple[float, float]:
        return (tokens := batch.labels[:, 1:].numel()), tokens

    def build_datasets(self, tokenizer: LosslessTokenizer, context: int, default_cache: Path) -> None:
        cache = Path(self.cache_dir or default_cache).expanduser()
        for split, sets in self._set_spans.items():
            streams = {name: cached_labels(spans, self.field, tokenizer, cache) for name, spans in sets.items()}
            parts = {
                name: RandomWindows(labels, context, self.batch_tokens)
                if split == "train"
                else ScoringWindows(labels, context, self.overlap)
                for name, labels in streams.items()
            }
            self.sets[split] = consecutive_ranges({name: part.count for name, part in parts.items()})
            self.datasets[split] = windows = JoinedWindows(list(parts.values()), tokenizer.boundary)
            lengths = np.full(windows.count, windows.length)
            if split != "train":
                self.samplers[split] = LengthBatchSampler(lengths, self.batch_tokens, buckets=1)
                continue
            if short := [name for name, part in parts.items() if part.length < windows.length]:
                raise InputError(f"the training set {short[0]} is shorter than the model's context, {context} tokens")
            items = self._epoch_items(lengths)
            items = np.resize(items, fill_batches(len(items), windows.length, self.batch_tokens))
            self.samplers[split] = LengthBatchSampler(
                lengths, self.batch_tokens, among=items, buckets=1, seed=self.seed
            )


def _hold_out(spans: list[Span], val_share: float, test_share: float) -> dict[str, list[Span]]:
    """The training set, then the validation set, then the test set."""
    if val_share + test_share >= 1:
        raise InputError(f"data.val_share ({val_share}) and data.test_share ({test_share}) leave nothing to train on")
    shares = {"train": 1 - val_share - test_share, "val": val_share, "test": test_share}
    size = total_size(spans)
    cuts = [0, size - round((val_share + test_share) * size), size - round(test_share * size), size]
    ranges = zip(shares, itertools.pairwise(cuts), strict=True)
    parts = {split: portion(spans, *ends) for split, ends in ranges if shares[split]}
    for split, part in parts.items():
        if not part:
            raise InputError(
                f"data.train is too small to divide, or has too few JSONL lines: its {split} part would be empty. "
                "Name data.val, or set data.val_share=0 and data.test_share=0"
            )
    return parts
