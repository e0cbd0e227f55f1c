"""The word and character errors of a set of transcripts."""

from collections.abc import Iterable, Iterator, Sequence

from seqtrain.training.error_counts import ErrorCounts, draw_alignment
from seqtrain.training.normalization import Normalization


class TranscriptScores:
    """Compares pairs of a reference and a hypothesis. A space between words counts as a character."""

    def __init__(self, pairs: Iterable[tuple[str, str]], normalization: Normalization) -> None:
        self._normalization = normalization
        self._pairs = [(normalization(reference), normalization(hypothesis)) for reference, hypothesis in pairs]
        self.words = [ErrorCounts.between(said.split(), heard.split()) for said, heard in self._pairs]
        self.characters = [ErrorCounts.between(said, heard) for said, heard in self._pairs]

    def rates(self) -> dict[str, float]:
        return ErrorCounts.total(self.words).rates("wer") | ErrorCounts.total(self.characters).rates("cer")

    def oracle_wer(self, alternatives: Iterable[Sequence[str]]) -> float:
        """The WER if each hypothesis were replaced by the best of its alternatives."""
        fewest = (
            min(ErrorCounts.between(said.split(), self._normalization(text).split()).errors for text in texts)
            for (said, _), texts in zip(self._pairs, alternatives, strict=True)
        )
        return sum(fewest) / ErrorCounts.total(self.words).length

    def report(self, names: Sequence[str]) -> Iterator[str]:
        """A paragraph of totals, then one with each named pair's alignment."""
        words, characters = ErrorCounts.total(self.words), ErrorCounts.total(self.characters)
        yield f"{self._normalization}\nwords: {words}\ncharacters: {characters}"
        for name, counts, (said, heard) in zip(names, self.words, self._pairs, strict=True):
            yield f"{name}\nwords: {counts}\n{draw_alignment(said.split(), heard.split())}".rstrip()
