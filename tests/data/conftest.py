import logging

import pytest


@pytest.fixture
def warnings(monkeypatch):
    """The messages that the package logs as warnings. `caplog` misses them once a command has set the logger up."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("seqtrain"), "handlers", [handler])
    return messages
