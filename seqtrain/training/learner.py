"""The optimizer's side of the training loop that every task shares."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from seqtrain.data.errors import InputError
from seqtrain.data.module import DataModule
from seqtrain.ops import sparse_tables
from seqtrain.training.averaging import WeightAverage
from seqtrain.training.captured_steps import CapturedSteps
from seqtrain.training.cluster import ranks
from seqtrain.training.epoch_loop import EpochLoop, Position
from seqtrain.training.finetuning.adaptation import Adaptation
from seqtrain.training.gradient import Costs, RunningStatistics, StepGradient, backpropagate
from seqtrain.training.optimization import Optimization
from seqtrain.training.settings import Settings, construct

log = logging.getLogger(__name__)

_FLOAT16_TOKENS = 1024  # a summed loss is divided by this, to suit the loss scaler's first guess
_MOST_COMPILATIONS = 128  # layers share graphs, but fine-tuning can make each one differ, and again once it is unfrozen


def is_logged(trainer: Trainer, step: int) -> bool:
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]  # set by a connector
    return interval > 0 and step % interval == 0


class Learner(LightningModule, ABC):
    """Steps and averages a model, and can go on from any step. A subclass says what a batch costs."""

    can_capture = False
    """Whether `forward` never waits for the device, so that CUDA graphs can replay it."""
    step_failed: Tensor
    """Whether the last step was skipped, for a loss or a gradient that is not finite."""

    def __init__(self, model: nn.Module, data: DataModule, config: Settings) -> None:
        super().__init__()
        self.model, self.data, self.config = model, data, config
        if config.get("compile", False) not in (True, False, "gpu"):
            raise InputError(f"compile must be true, false or gpu, not {config['compile']!r}")
        self.optimization = construct("optim", Optimization, config["optim"])
        self.adaptations: list[Adaptation] = []
        self.learning_rates: dict[nn.Parameter, float] = {}  # the peaks that are not `optim.lr`
        self.total_steps = 0
        self.average: WeightAverage | None = None
        self._resumed: dict[str, Any] = {}
        self._logged_costs: list[Costs] = []
        self._step_is_new = True

    @abstractmethod
    def forward(self, batch: Any) -> Costs:
        """Named costs summed over the batch, of which `loss` is minimised, and the number of tokens they cover."""

    def compile_training(self) -> None:
        raise InputError(f"compile=true is not offered for a {self.config['task']} model")

    def on_fit_start(self) -> None:
        if self.config["compile"] is True or (self.config["compile"] == "gpu" and self.on_gpu):
            torch.compiler.reset()  # torch limits a function's graphs, and a sweep's earlier jobs would count
            dynamo = torch._dynamo.config
            dynamo.recompile_limit = max(dynamo.recompile_limit, _MOST_COMPILATIONS)
            self.compile_training()

    @property
    def training_progress(self) -> float:
        """The share of the run's steps that has been taken."""
        return self.global_step / self.total_steps

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        position, average = EpochLoop.of(self.trainer).position._asdict(), self.average and self.average.state_dict()
        checkpoint["training"] = {"position": position, "average": average, "data": self.data.digest}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._resumed = checkpoint["training"]
        position = Position(**self._resumed["position"])
        if self._resumed["data"] != self.data.digest:  # refusing would strand a run whose corpus had to be repaired
            log.warning("The training data has changed since the checkpoint: this epoch may repeat or miss items")
        del checkpoint["loops"]
        EpochLoop.of(self.trainer).resume_after(position)
        self.data.resume_at(position.epoch, position.batches_in_epoch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self.total_steps = int(self.trainer.estimated_stepping_batches)
        # A fused step unscales float16 gradients itself, which is too late for clipping them.
        optimizer = self.optimization.optimizer(self.model, self.learning_rates, fused=self._scaler is None)
        self._schedule = self.optimization.schedule(optimizer, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self._schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        resumed, self._resumed = self._resumed, {}
        if resumed:
            step = resumed["position"]["step"]
            self._adapt(step)
            for group, lr_share in zip(self._schedule.optimizer.param_groups, self._schedule.lr_lambdas, strict=True):
                group["lr"] = group["initial_lr"] * lr_share(step)  # the schedule's end may have moved
        if self.optimization.average_decay:
            self.average = WeightAverage(self.model, self.optimization.average_decay)
            if resumed:
                self.average.load_state_dict(resumed["average"])
        self._statistics = RunningStatistics(self.model)
        self._prepare_gradient()
        self._try_largest_batches()
        self._seed = int(np.random.SeedSequence([self.config["seed"], ranks.rank()]).generate_state(1)[0])
        if self.on_gpu:
            torch.cuda.manual_seed(self._seed)

    def on_train_end(self) -> None:
        self.average = None
        del self._gradient, self._backpropagate
        self.zero_grad()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Includes the backward pass."""
        if self._step_is_new:
            self._gradient.clear()
            self._step_is_new = False
        if not batch:
            return self._gradient.loss.new_zeros(())
        self._seed_batch(self.trainer.fit_loop.total_batch_idx)
        costs, tokens = self._backpropagate(batch)
        self._gradient.count(costs["loss"], tokens)
        if is_logged(self.trainer, self.global_step + 1):
            self._logged_costs.append((costs, tokens))
        return costs["loss"] / tokens

    def backward(self, *_: Any, **__: Any) -> None:
        """`training_step` has done it."""

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        """`training_step` does it, in place."""

    def on_validation_model_zero_grad(self) -> None:
        """The gradients must stay in place."""

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        assert optimizer_closure is not None
        loss = optimizer_closure()
        self._gradient.finish(_FLOAT16_TOKENS if self._scaler else 1)
        optimizer.step(closure=lambda: loss)
        self._step_is_new = True
        finished_steps = self.global_step + 1  # Lightning counts the step once this returns
        if self.average:
            self.average.update(finished_steps)
        if is_logged(self.trainer, finished_steps):
            self._log_costs()
        if self._adapt(finished_steps):
            if self.average:
                self.average.cover(self.model)
            self._prepare_gradient()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """The last hook before the optimizer's update, which is therefore also called off here."""
        is_good = self._gradient.clip(gradient_clip_val or 0, gradient_clip_algorithm == "value").isfinite()
        self.step_failed = ~is_good
        if self._scaler and self._scaler.get_scale() > 1:  # overflow is how a scaler finds its scale
            self.step_failed = ~self._gradient.loss.isfinite()
        self._statistics.settle(is_good)
        if optimizer.defaults.get("fused"):
            optimizer.found_inf = self.step_failed.float()  # type: ignore[attr-defined]  # as a loss scaler sets it
        elif not is_good:
            self.zero_grad()
        if self.average:
            self.average.before_step()

    @property
    def _scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _prepare_gradient(self) -> None:
        """For the parameters that train from now on."""
        self._gradient, scaler = StepGradient(self.model), self._scaler
        scale = (lambda loss: scaler.scale(loss / _FLOAT16_TOKENS)) if scaler else None
        self._backpropagate: Callable[[Any], Costs] = functools.partial(backpropagate, self, scale=scale)
        # A graph cannot hold a sparse gradient, whose size depends on the batch.
        capturable = self.can_capture and self.on_gpu and not scaler and not sparse_tables(self.model)
        if capturable and self.config["cuda_graphs"]:
            self._backpropagate = CapturedSteps(self)

    def _try_largest_batches(self) -> None:
        """So that memory runs out now, if it ever would. This leaves no trace in the model."""
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        moments = [] if self.trainer.optimizers[0].state else [torch.empty_like(weight) for weight in 2 * trained]
        for batch in self.data.largest_batches():
            on_device = self.trainer.strategy.batch_to_device(batch)
            with self.trainer.precision_plugin.train_step_context():
                self._backpropagate(on_device)
                if isinstance(self._backpropagate, CapturedSteps):  # a new shape runs beside the graphs' own memory
                    self._backpropagate(on_device)
                    backpropagate(self, on_device)
        del moments
        for buffer, before in buffers.items():
            buffer.copy_(before)

    def _seed_batch(self, number: int) -> None:
        """Dropout and masks depend on the batch's number alone, so a resumed run draws what it would have drawn."""
        torch.default_generator.manual_seed((self._seed + number) % 2**32)
        if self.on_gpu:  # seeding again would make cuDNN set up its dropout again
            torch.cuda.default_generators[self.device.index].set_offset(number << 32)

    def _log_costs(self) -> None:
        """This reads values back from the device, so it happens only on the steps that are written."""
        own = [
            ({name: cost.item() for name, cost in costs.items()}, count.item()) for costs, count in self._logged_costs
        ]
        batches, self._logged_costs = [batch for part in ranks.gather(own) for batch in part], []
        tokens = sum(count for _, count in batches)
        for name in batches[0][0] if batches else ():
            self.log(f"train/{name}", sum(costs[name] for costs, _ in batches) / tokens, batch_size=1)
        self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"], batch_size=1)

    def _adapt(self, step: int) -> bool:
        """Returns whether more parameters train from now on."""
        thawed = [adaptation.after_step(step, self.total_steps) for adaptation in self.adaptations]
        return any(thawed)
