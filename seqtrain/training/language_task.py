"""Language modelling as a task of the shared loop."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.data.module import DataModule
from seqtrain.data.text_module import TextData
from seqtrain.data.windows import WindowBatch
from seqtrain.decoding.generator import Generator
from seqtrain.models.padding import padding_mask
from seqtrain.models.sparse_transformer import SparseTransformer
from seqtrain.ops.jit import cache_folder
from seqtrain.training.gradient import Costs
from seqtrain.training.settings import Settings, applying, construct
from seqtrain.training.task import Task

_SAMPLE_TOKENS = 200


class Score(NamedTuple):
    bits: float
    bytes: int


class LanguageTask(Task):
    data_class = TextData
    architecture = "sparse_transformer"
    inherited_data = ("field", "raw", "overlap", "batch_tokens")
    model: SparseTransformer
    tokenizer: LosslessTokenizer
    data: TextData

    def __init__(
        self, model: SparseTransformer, tokenizer: LosslessTokenizer, data: TextData, config: Settings
    ) -> None:
        super().__init__(model, tokenizer, data, config)
        self._generator = construct("decoding", Generator, config["decoding"], model, tokenizer)
        with applying("data"):
            data.build_datasets(tokenizer, model.context, cache_folder().with_name("tokens"))
        self._byte_counts = torch.from_numpy(tokenizer.byte_counts)
        self.can_capture = not model.replays_dropout

    @classmethod
    def learn_tokenizer(cls, data: DataModule, settings: Settings) -> LosslessTokenizer:
        return construct("tokenizer", LosslessTokenizer.train, settings, data.training_texts())

    def initialize_from_data(self) -> None:
        """The model takes nothing from its data."""

    def compile_training(self) -> None:
        self.model.compile_training()

    def forward(self, batch: WindowBatch) -> Costs:
        return self.model.costs(batch.labels), batch.labels.new_full((), batch.labels[:, 1:].numel())

    def infer(self, batch: WindowBatch) -> list[Score]:
        targets = batch.labels[:, 1:]
        nats = F.cross_entropy(self.model(batch.labels[:, :-1]).flatten(0, 1), targets.flatten(), reduction="none")
        sizes = self._byte_counts.to(targets.device)[targets] * padding_mask(batch.first_scored, targets.shape[1])
        bits = nats.view_as(targets).where(sizes > 0, 0).sum(1, dtype=torch.float64) / math.log(2)
        return [Score(*score) for score in zip(bits.tolist(), sizes.sum(1).tolist(), strict=True)]

    def metrics(self, split: str) -> dict[str, float]:
        bits, sizes = zip(*self.results[split].values(), strict=True)
        return {"bpb": math.fsum(bits) / sum(sizes)}

    def rank(self, metrics: Mapping[str, Tensor]) -> float:
        return metrics["val/bpb"].item()

    def write_results(self, split: str, folder: Path) -> None:
        """A line for each window, with the range of the split's text that it scored."""
        with (folder / f"{split}_scores.jsonl").open("w", encoding="utf-8") as file:
            offset = 0
            for _, score in sorted(self.results[split].items()):
                print(json.dumps({"offset": offset, "bytes": score.bytes, "bits": score.bits}), file=file)
                offset += score.bytes

    def describe_results(self, split: str, run_dir: Path) -> str:
        # Lightning has moved the model to the CPU, whose ops a GPU run has not built.
        self.model.to(self.trainer.strategy.root_device).eval()
        length = min(_SAMPLE_TOKENS, self._generator.sampling.max_tokens)
        sample = self._generator.generate(max_tokens=length, seed=self.config["seed"])
        printable = "".join(character for character in sample if character.isprintable() or character in "\n\t")
        command = self.predict_command(run_dir, "input=The first")
        return f"A sample:\n\n{printable}\n\nTry next:\n  {command}"
