"""A whole training step of the Multi30k translator under each policy, beside the same model's offline step."""

from collections.abc import Iterator

import torch
from harness import Case, Step, relative_error
from recipes import TrainingStep, training_settings
from torch import Tensor, nn

from seqtrain.data.parallel_module import ParallelBatch
from seqtrain.training.gradient import Costs
from seqtrain.training.loading import build_model
from seqtrain.training.optimization import Optimization

_SENTENCES, _PIECES, _VOCAB_SIZE = 272, 15, 8000  # the recipe's median batch


class _Training(nn.Module):
    def __init__(self, kind: str, device: torch.device, graphs: bool) -> None:
        super().__init__()
        config = training_settings("experiment=translate_multi30k", f"model.policy.kind={kind}")
        self.model = build_model(config["model"], _VOCAB_SIZE).to(device)
        self.model.ends_word[:-1].bernoulli_(0.85)
        source, target = torch.randint(_VOCAB_SIZE, (2, _SENTENCES, _PIECES), device=device)
        source[:, -1] = target[:, -1] = _VOCAB_SIZE
        lengths = torch.full((_SENTENCES,), _PIECES, device=device)
        self.batch = ParallelBatch(source, target, lengths, lengths)
        self.step = TrainingStep(self, Optimization(**config["optim"]), self.batch, graphs)

    def forward(self, batch: ParallelBatch) -> Costs:
        return self.model(batch.source, batch.target, batch.target_lengths), batch.target_lengths.sum()

    def loss(self, bfloat16: bool) -> Tensor:
        with torch.autocast(self.batch.source.device.type, torch.bfloat16, enabled=bfloat16):
            costs, tokens = self(self.batch)
        return costs["loss"] / tokens


def _error(kind: str, device: torch.device) -> float:
    """Of the loss in the training precision, without dropout and sampling, against float32."""
    training = _Training(kind, device, graphs=False).eval()
    return relative_error([training.loss(device.type == "cuda")], [training.loss(False)])


def step_cases(device: torch.device) -> Iterator[Case]:
    for graphs in (True, False) if device.type == "cuda" else (False,):
        offline: Step = _Training("offline", device, graphs).step
        for kind in ("wait_k", "hard", "lookback", "chunkwise"):
            step = _Training(kind, device, graphs).step
            label = f"{kind}, {'CUDA graph' if graphs else 'eager'}"
            yield Case(label, step, lambda kind=kind: _error(kind, device), 1e-2, {"Offline": offline})
