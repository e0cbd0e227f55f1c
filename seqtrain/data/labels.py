"""Tokenised sentences in one array."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from seqtrain.data.tokenizer import Tokenizer


class LabelRows:
    """Each sentence's labels, followed by the end label, `len(tokenizer)`."""

    def __init__(self, tokenizer: Tokenizer, sentences: Iterable[str]) -> None:
        labels, ends, end_label = array("i"), array("q"), len(tokenizer)
        for sentence in sentences:
            labels.extend([*tokenizer.encode(sentence), end_label])
            ends.append(len(labels))
        self.lengths = np.diff(ends, prepend=0).astype(np.int64)
        self._starts = self.lengths.cumsum() - self.lengths
        self._labels = np.array(labels, np.int32)

    def padded(self, indices: Sequence[int] | np.ndarray, width: int | None = None) -> Tensor:
        """(len(indices), width), padded by repeating the end label. The width is by default the longest row's."""
        lengths = self.lengths[indices]
        columns = np.minimum(np.arange(width or lengths.max()), lengths[:, None] - 1)
        return torch.from_numpy(self._labels[self._starts[indices, None] + columns]).long()
