"""Speech recognition as a task of the shared loop."""

import json
import logging
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.data.sources import source_names
from seqtrain.data.speech_dataset import SpeechBatch
from seqtrain.data.speech_module import SpeechData
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.utterance import Utterance
from seqtrain.decoding.recognizer import Recognizer, Transcript
from seqtrain.models.transducer import Transducer
from seqtrain.training.minimum_wer import MinimumWer
from seqtrain.training.normalization import named_normalization
from seqtrain.training.settings import Settings, applying, construct
from seqtrain.training.streaming_scores import Streamed, stream_batch, streaming_metrics
from seqtrain.training.task import Task, spread_examples
from seqtrain.training.transcript_scores import TranscriptScores

log = logging.getLogger(__name__)

_NORMALIZATION_BATCHES = 20


class _Heard(NamedTuple):
    text: str
    n_best: list[Transcript]
    """Empty unless `decoding.n_best` is set."""
    streamed: dict[int, Streamed]
    """By chunk size; empty unless the model streams."""


class SpeechTask(Task):
    data_class = SpeechData
    architecture = "transducer"
    model: Transducer
    data: SpeechData

    def __init__(self, model: Transducer, tokenizer: Tokenizer, data: SpeechData, config: Settings) -> None:
        super().__init__(model, tokenizer, data, config)
        with applying("data"):
            data.build_datasets(tokenizer, model.sample_rate)
        self._recognizer = construct("decoding", Recognizer, config.get("decoding", {}), model, tokenizer)
        self._normalization = named_normalization(config.get("normalization", "none"))
        self._check_words_remain()
        self._minimum_wer: MinimumWer | None = None
        if "train" in data.splits and (mwer := (config.get("finetune") or {}).get("mwer")):
            self._minimum_wer = construct("finetune.mwer", MinimumWer, mwer, model, tokenizer, self._normalization)
        self.can_capture = not self._minimum_wer and not model.encoder_cache

    def initialize_from_data(self) -> None:
        batches = self.data.first_batches(_NORMALIZATION_BATCHES)
        self.model.features.fit_normalization((batch.audio, batch.audio_lengths) for batch in batches)

    def compile_training(self) -> None:
        self.model.compile_training()

    def forward(self, batch: SpeechBatch) -> tuple[dict[str, Tensor], Tensor]:
        costs = (self._minimum_wer or self.model)(batch.audio, batch.audio_lengths, batch.targets, batch.target_lengths)
        return costs, (batch.target_lengths + 1).sum()

    def infer(self, batch: SpeechBatch) -> list[_Heard]:
        inputs = batch.audio, batch.audio_lengths
        streams = stream_batch(self._recognizer, *inputs, self._chunk_sizes())
        if self._recognizer.n_best is None:
            texts = self._recognizer.transcribe_batch(*inputs)
            return [_Heard(text, [], streamed) for text, streamed in zip(texts, streams, strict=True)]
        lists = self._recognizer.n_best_batch(*inputs)
        return [_Heard(n_best[0].text, n_best, streamed) for n_best, streamed in zip(lists, streams, strict=True)]

    def metrics(self, split: str) -> dict[str, float]:
        scores = self._scores(split)
        rates = scores.rates()
        results = self._results(split)
        streaming = streaming_metrics(
            [utterance.text for utterance, _ in results], [heard.streamed for _, heard in results], self._normalization
        )
        if self.trainer.state.fn == "fit":  # the rest would crowd the progress lines
            return {name: rates[name] for name in ("wer", "cer")} | streaming
        if self._recognizer.n_best is not None:
            rates["oracle_wer"] = scores.oracle_wer([text for text, _ in heard.n_best] for _, heard in results)
        return rates | streaming

    def rank(self, metrics: Mapping[str, Tensor]) -> float:
        """A streaming model serves both uses, so both count."""
        names = ["val/wer", *(f"val/wer_{size}ms" for size in self._chunk_sizes())]
        return statistics.fmean(metrics[name].item() for name in names)

    def write_results(self, split: str, folder: Path) -> None:
        """A manifest of the split with each hypothesis added as `pred_text`, and each utterance's alignment."""
        names = [utterance.name for utterance, _ in self._results(split)]
        alignments = folder / f"{split}_alignments.txt"
        alignments.write_text("\n\n".join(self._scores(split).report(names)) + "\n", "utf-8", "surrogateescape")
        log.info("Scored with %s; see %s", self._normalization, alignments)
        with (folder / f"{split}_transcripts.jsonl").open("w", encoding="utf-8") as file:
            for utterance, heard in self._results(split):
                entry: dict[str, Any] = {
                    "audio_filepath": str(utterance.path.absolute()),
                    "offset": utterance.offset,
                    "duration": utterance.duration,
                    "text": utterance.text,
                    "pred_text": heard.text,
                }
                if heard.n_best:
                    entry["n_best"] = [transcript._asdict() for transcript in heard.n_best]
                if heard.streamed:
                    entry["streamed"] = {f"{size}ms": result._asdict() for size, result in heard.streamed.items()}
                print(json.dumps(entry, ensure_ascii=False), file=file)

    def describe_results(self, split: str, run_dir: Path) -> str:
        examples = spread_examples(self._results(split))
        # `predict` cannot read the listings of a user's own data class.
        source = examples[0][0].path if self.config["data_class"] else source_names(self.config["data"][split])[0]
        command = self.predict_command(run_dir, f"input={source}")
        lines = [f"  said:  {utterance.text}\n  heard: {heard.text}\n" for utterance, heard in examples]
        return "\n".join([f"Some {split} transcripts:\n", *lines, f"Try next:\n  {command}"])

    def _chunk_sizes(self) -> list[int]:
        """Those to score: the one that was asked for, or else all that the model trains with, but one during `fit`."""
        if self._recognizer.chunk_ms is not None:
            return [self._recognizer.chunk_ms]
        if (chunks := self.model.chunks) is None:
            return []
        return [chunks.usual_ms] if self.trainer.state.fn == "fit" else chunks.sizes_ms

    def _check_words_remain(self) -> None:
        """An error rate is a share of the reference's words."""
        for split in (split for split in self.data.splits if split != "train"):
            for items in self.data.sets[split].values():
                if not any(self._normalization(self.data.utterances[split][index].text) for index in items):
                    raise InputError(f"in a {split} set, no word of the transcripts is left by {self._normalization}")

    def _scores(self, split: str) -> TranscriptScores:
        pairs = ((utterance.text, heard.text) for utterance, heard in self._results(split))
        return TranscriptScores(pairs, self._normalization)

    def _results(self, split: str) -> list[tuple[Utterance, _Heard]]:
        return [(self.data.utterances[split][index], heard) for index, heard in sorted(self.results[split].items())]
