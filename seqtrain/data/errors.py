"""The error that stands for a user's mistake."""


class InputError(ValueError):
    """A file or a setting is wrong. The message says which, and the commands print it without a traceback."""
