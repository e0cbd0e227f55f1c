"""What the training loop knows of fine-tuning."""

from torch import Tensor


class Adaptation:
    """A change to a model that lasts as long as it trains. Checkpoints hold the ordinary model that it amounts to."""

    is_complete = True
    """Whether the model is by now what the recipe asks for, and so may be the run's best."""

    def after_step(self, step: int, total_steps: int) -> bool:
        """Called once `step` steps are taken. Returns whether more parameters train from now on.

        Tensors must change in place, since a CUDA graph may be reading them.
        """
        return False

    def ordinary_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The adapted model's weights as a checkpoint holds them."""
        return weights

    def remove(self) -> None:
        """Make the model one that loads such a checkpoint."""
