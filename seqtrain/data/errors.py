"""What ends a command with a message, not a traceback."""

from signal import Signals


class InputError(ValueError):
    """A file or a setting is wrong. The message says which, and the commands print it without a traceback."""


class UnreadableItem(InputError):
    """A dataset cannot read the item at `index`. The loader asks again for the batch without it."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


class Stopped(BaseException):
    """A signal ends the command."""

    def __init__(self, signal: int, outcome: str = "") -> None:
        super().__init__(f"received {Signals(signal).name}{outcome}")
        self.signal, self.status = signal, 128 + signal
