"""A plain Lightning run of stock parts: `stock.py RESULT_FILE FIRST_BATCH BATCHES SETTING...`.

It takes its sizes and batches from seqtrain's settings. It goes through the batches twice and times the second pass,
so it pays for no kernel's plan.
"""

import itertools
import sys
from typing import Any

import soundfile
import torch
import torchaudio
from lightning.pytorch import LightningModule, Trainer
from monotonic import alignment_loop
from recipes import training_settings
from stopwatch import Stopwatch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from seqtrain.data.sampler import BatchPlan
from seqtrain.models.translator import policy
from seqtrain.training.tasks import new_task


class StockTransducer(nn.Module):
    def __init__(self, vocab_size: int, settings: dict[str, Any]) -> None:
        super().__init__()
        encoder, joint_dim, predictor_dim = settings["encoder"], settings["joint"]["dim"], settings["predictor"]["dim"]
        channels, dim, self.blank = encoder["subsampling_channels"], encoder["dim"], vocab_size
        self.mel = torchaudio.transforms.MelSpectrogram(n_fft=512, win_length=400, hop_length=160, n_mels=80)
        self.masks = torchaudio.transforms.SpecAugment(10, 30, 2, 27, zero_masking=True)
        self.subsampling = nn.Sequential(
            nn.Conv2d(1, channels, 3, 2, 1), nn.ReLU(), nn.Conv2d(channels, channels, 3, 2, 1), nn.ReLU()
        )
        self.projection = nn.Linear(20 * channels, dim)
        sizes = (encoder[name] for name in ("heads", "feed_forward_dim", "layers", "conv_kernel", "dropout"))
        self.conformer = torchaudio.models.Conformer(dim, *sizes)
        self.embedding = nn.Embedding(vocab_size + 1, predictor_dim)
        self.from_encoder, self.from_predictor = nn.Linear(dim, joint_dim), nn.Linear(2 * predictor_dim, joint_dim)
        self.output = nn.Linear(joint_dim, vocab_size + 1)

    def forward(self, audio: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor) -> dict[str, Tensor]:
        with torch.autocast(audio.device.type, enabled=False):
            features = self.masks((self.mel(audio)[..., :-1] + 1e-6).log())
        x = self.projection(self.subsampling(features[:, None]).flatten(1, 2).mT)
        encoded, frames = self.conformer(x, (lengths // 160 + 3) // 4)
        predicted = self.embedding(F.pad(targets, (2, 0), value=self.blank).unfold(1, 2, 1)).flatten(2)
        with torch.autocast(audio.device.type, torch.float16, enabled=audio.is_cuda):  # its loss has no bfloat16
            logits = self.output(
                (self.from_encoder(encoded)[:, :, None] + self.from_predictor(predicted)[:, None]).tanh()
            )
            loss = torchaudio.functional.rnnt_loss(logits, targets, frames.int(), target_lengths.int())
        return {"loss": loss}


class StockSpeech(Dataset[Any]):
    def __init__(self, task: Any) -> None:
        self._utterances, self._tokenizer = task.data.utterances["train"], task.tokenizer

    def __getitem__(self, plan: BatchPlan) -> list[Tensor]:
        utterances = [self._utterances[index] for index in plan.indices]
        clips = [torch.from_numpy(soundfile.read(item.path, dtype="float32")[0]) for item in utterances]
        labels = [torch.tensor(self._tokenizer.encode(item.text), dtype=torch.int32) for item in utterances]
        sides = [(pad_sequence(rows, batch_first=True), torch.tensor(list(map(len, rows)))) for rows in (clips, labels)]
        return [*sides[0], *sides[1]]


class PlainLoop(LightningModule):
    def __init__(self, model: nn.Module, inputs: int) -> None:
        super().__init__()
        self.model, self._inputs = model, inputs

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.model(*batch[: self._inputs])["loss"]
        self.log("loss", loss, batch_size=1)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # the Trainer's own clipping refuses a fused optimizer

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def main() -> None:
    file, first, steps, *overrides = sys.argv[1:]
    config = training_settings(*overrides)
    task: Any = new_task(config)
    sampler, ours = task.data.samplers["train"], task.data.datasets["train"]
    every_plan = itertools.chain.from_iterable(map(sampler.plans, itertools.count()))
    plans = list(itertools.islice(every_plan, int(first), int(first) + int(steps)))
    if config["task"] == "speech":
        module, dataset = PlainLoop(StockTransducer(len(task.tokenizer), config["model"]), 4), StockSpeech(task)
        amount = sum(task.data.utterances["train"].durations[plan.indices].sum() for plan in plans)
    else:
        policy.monotonic_alignment = lambda p_choose: alignment_loop(p_choose.flatten(0, 1)).view_as(p_choose)
        module, dataset = PlainLoop(task.model, 3), ours
        amount = sum(task.data.measure(ours[plan])[0] for plan in plans)
    on_gpu = torch.cuda.is_available()
    Trainer(
        devices=1,
        precision="bf16-mixed" if on_gpu else "32-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[Stopwatch(len(plans), len(plans), file, float(amount))],
    ).fit(
        module, DataLoader(dataset, None, sampler=2 * plans, num_workers=config["data"]["workers"], pin_memory=on_gpu)
    )


if __name__ == "__main__":
    main()
