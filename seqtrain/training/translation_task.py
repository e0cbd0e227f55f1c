"""Translation as a task of the shared loop."""

import json
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

import torch
from sacrebleu import BLEU, CHRF
from torch import Tensor

from seqtrain.data.errors import InputError
from seqtrain.data.parallel_module import ParallelBatch, ParallelData
from seqtrain.data.parallel_text import Pair
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.translator import Translation, Translator
from seqtrain.models.translator import MonotonicTransformer
from seqtrain.training.cluster import ranks
from seqtrain.training.latency import latencies
from seqtrain.training.settings import Settings, applying, construct
from seqtrain.training.task import Task, spread_examples


class TranslationTask(Task):
    data_class = ParallelData
    architecture = "translator"
    marks_word_ends = True
    can_capture = True
    inherited_data = ("source", "target")
    model: MonotonicTransformer
    tokenizer: Tokenizer
    data: ParallelData

    def __init__(self, model: MonotonicTransformer, tokenizer: Tokenizer, data: ParallelData, config: Settings) -> None:
        super().__init__(model, tokenizer, data, config)
        if data.source and (data.target, data.source) == (config["data"]["source"], config["data"]["target"]):
            raise InputError(f"the model translates from {data.target} to {data.source}, not the other way")
        with applying("data"):
            data.build_datasets(tokenizer)
        self._translator = construct("decoding", Translator, config["decoding"], model, tokenizer)
        model.ends_word[: len(tokenizer)] = torch.tensor(tokenizer.ends_word)

    def initialize_from_data(self) -> None:
        """The model takes nothing from its data but the tokenizer."""

    def forward(self, batch: ParallelBatch) -> tuple[dict[str, Tensor], Tensor]:
        return self.model(batch.source, batch.target, batch.target_lengths), batch.target_lengths.sum()

    def on_train_batch_start(self, batch: ParallelBatch, batch_idx: int) -> None:
        self.model.policy.set_training_progress(self.training_progress)

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._held_out_totals = torch.zeros(2, dtype=torch.float64)

    def validation_step(self, batch: ParallelBatch, batch_idx: int) -> None:
        super().validation_step(batch, batch_idx)
        if batch:
            costs, tokens = self(batch)
            self._held_out_totals += torch.stack([costs["loss"], tokens]).cpu()

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        loss, tokens = map(sum, zip(*ranks.gather(self._held_out_totals.tolist()), strict=True))
        self.log("val/loss", loss / tokens)

    def infer(self, batch: ParallelBatch) -> list[Translation]:
        return self._translator.trace_batch(batch.source)

    def metrics(self, split: str) -> dict[str, float]:
        results = self._results(split)
        corpus = [translation.text for _, translation in results], [[pair.target for pair, _ in results]]
        scores = {"bleu": BLEU(force=True).corpus_score(*corpus).score, "chrf": CHRF().corpus_score(*corpus).score}
        # SimulEval, too, skips a sentence for which nothing was written, and takes an empty reference for one word.
        lags = [
            latencies(translation.delays, len(pair.source.split()), len(pair.target.split(" ")))
            for pair, translation in results
            if translation.delays
        ]
        return scores | {name: fmean(lag[name] for lag in lags) for name in (lags[0] if lags else ())}

    def rank(self, metrics: Mapping[str, Tensor]) -> float:
        # BLEU alone would prefer a learned policy from before it learned to hurry.
        return metrics["val/loss"].item() if self.model.policy.is_learned else -metrics["val/bleu"].item()

    def write_results(self, split: str, folder: Path) -> None:
        with (folder / f"{split}_translations.jsonl").open("w", encoding="utf-8") as file:
            for pair, (text, delays) in self._results(split):
                entry = {"source": pair.source, "reference": pair.target, "translation": text, "delays": delays}
                print(json.dumps(entry, ensure_ascii=False), file=file)

    def describe_results(self, split: str, run_dir: Path) -> str:
        examples = spread_examples(self._results(split))
        lines = [f"  read:  {pair.source}\n  wrote: {translation.text}\n" for pair, translation in examples]
        advice = f"Try next:\n  echo {shlex.quote(examples[0][0].source)} | {self.predict_command(run_dir)}"
        return "\n".join([f"Some {split} translations:\n", *lines, advice])

    def plotter(self, split: str, number: int) -> Callable[[Path], Path]:
        from seqtrain.training.path_plot import draw_path  # matplotlib is slow to import

        count = len(self.data.pairs[split])
        if type(number) is not int or not 1 <= number <= count:
            raise InputError(f"plot must be the number of a sentence, from 1 to {count}, not {number!r}")

        def plot(folder: Path) -> Path:
            pair, (text, delays) = self._results(split)[number - 1]
            draw_path(pair.source.split(), text.split(), delays, path := folder / f"{split}_path_{number}.png")
            return path

        return plot

    def _results(self, split: str) -> list[tuple[Pair, Translation]]:
        return [(self.data.pairs[split][index], result) for index, result in sorted(self.results[split].items())]
