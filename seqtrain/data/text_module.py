"""The data of a language model's run."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from seqtrain.data.documents import read_documents
from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.data.module import DataModule
from seqtrain.data.sampler import LengthBatchSampler
from seqtrain.data.sources import Sources
from seqtrain.data.spans import Span, find_spans, portion, total_size
from seqtrain.data.token_cache import cached_labels
from seqtrain.data.windows import RandomWindows, ScoringWindows, Windows

log = logging.getLogger(__name__)

_SAMPLE_PARTS, _SAMPLE_PART_BYTES = 128, 1 << 16


class TextData(DataModule):
    """Holds no split in memory. See `conf/data/text.yaml`."""

    def __init__(
        self,
        *,
        train: Sources | None = None,
        val: Sources | None = None,
        test: Sources | None = None,
        val_share: float = 0.1,
        test_share: float = 0.0,
        field: str = "text",
        batch_tokens: int = 16384,
        overlap: float = 0.5,
        cache_dir: str | None = None,
        workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__(workers)
        for name, share in {"val_share": val_share, "test_share": test_share, "overlap": overlap}.items():
            if not 0 <= share < 1:
                raise InputError(f"data.{name} must be at least 0 and under 1, not {share}")
        self.field, self.batch_tokens, self.overlap, self.seed = field, batch_tokens, overlap, seed
        self.cache_dir = cache_dir
        self.spans = {split: find_spans(sources) for split, sources in {"val": val, "test": test}.items() if sources}
        if train:
            self.spans = {"train": find_spans(train, itertools.chain(*self.spans.values()))} | self.spans
            self.spans |= _hold_out(self.spans["train"], 0 if val else val_share, 0 if test else test_share)
        for split, spans in self.spans.items():
            log.info(f"{split}: {total_size(spans):,} bytes of {len(spans):,} file(s)")

    @property
    def splits(self) -> list[str]:
        return list(self.spans)

    def training_texts(self) -> Iterator[bytes]:
        """All of a small training set, and evenly spaced parts of a large one."""
        spans = self.spans["train"]
        step = max(_SAMPLE_PART_BYTES, total_size(spans) // _SAMPLE_PARTS)
        for start in range(0, total_size(spans), step):
            documents = read_documents(portion(spans, start, start + _SAMPLE_PART_BYTES), self.field)
            yield from itertools.chain.from_iterable(documents)

    def build_datasets(self, tokenizer: LosslessTokenizer, context: int, default_cache: Path) -> None:
        cache = Path(self.cache_dir or default_cache).expanduser()
        for split, spans in self.spans.items():
            labels = cached_labels(spans, self.field, tokenizer, cache)
            windows: Windows
            if split == "train":
                windows, seed = RandomWindows(labels, context, self.batch_tokens), self.seed
            else:
                windows, seed = ScoringWindows(labels, context, self.overlap), None
            lengths = np.full(windows.count, windows.length)
            self.datasets[split] = windows
            self.samplers[split] = LengthBatchSampler(lengths, self.batch_tokens, buckets=1, seed=seed)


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
