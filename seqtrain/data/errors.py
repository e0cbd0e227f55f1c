"""The errors that stand for a user's mistake."""


class InputError(ValueError):
    """A file or a setting is wrong. The message says which, and the commands print it without a traceback."""


class UnreadableItem(InputError):
    """A dataset cannot read the item at `index`. The loader asks again for the batch without it."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index
