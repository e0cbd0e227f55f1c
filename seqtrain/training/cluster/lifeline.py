"""Ends every rank as soon as one fails or dies. NCCL alone would leave them waiting for half an hour."""

import os
import sys
import threading
import traceback
from contextlib import suppress
from datetime import timedelta
from types import TracebackType

import torch
from torch import distributed

from seqtrain.data.errors import InputError, Stopped
from seqtrain.ops.jit import BuildError
from seqtrain.training.cluster import ranks

_NOTE_BYTES = 4096
_PATIENCE = 5.0  # seconds


class Lifeline:
    """The ranks form a ring, and a thread of each waits for one note from the rank before: a status and a message.

    A bad note, or a closed connection, is passed on and ends the process, whatever its main thread is waiting for.
    A node's first rank speaks for the node: it prints the message and exits with the status.
    """

    def __init__(self, local_rank: int) -> None:
        self._group, self._speaks = ranks.patient_group(), local_rank == 0
        self._rank, count = self._group.rank(), self._group.size()
        self._previous, self._next = (self._rank - 1) % count, (self._rank + 1) % count
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._has_sent = self._has_failed = False

    def __enter__(self) -> None:
        self._listener.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            ranks.highest(0)  # so that no rank leaves the ring while another may still fail
            self._send(0, "")
            self._listener.join(_PATIENCE)
            return
        # This error may only be the echo of another rank's, or one that the first rank is about to report too.
        self._listener.join(_PATIENCE / 2 if self._rank else _PATIENCE / 10)
        self._has_failed = True
        if isinstance(error, Stopped):
            self._send(error.status, f"seqtrain: rank {self._rank} {error}")
        elif isinstance(error, InputError | BuildError | OSError):
            self._send(1, f"seqtrain: error: rank {self._rank}: {error}")
        else:
            if not self._speaks:
                traceback.print_exception(error)
            self._send(1, f"seqtrain: error: rank {self._rank}: {type(error).__name__}: {error}")
        self._listener.join(_PATIENCE)
        if not self._speaks:
            os._exit(1)

    def _listen(self) -> None:
        note = torch.zeros(_NOTE_BYTES, dtype=torch.uint8)
        try:
            distributed.recv(note, group=self._group, group_src=self._previous)
            status, message = int(note[0]), bytes(note[1:].tolist()).rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            status, message = 1, f"seqtrain: error: rank {self._previous} was killed or cannot be reached"
        if status and not self._has_failed:
            if self._speaks:
                print(f"\n{message}", file=sys.stderr, flush=True)
            self._send(status, message)
            os._exit(status if self._speaks else 0)  # or Lightning kills the speaker, perhaps before it has spoken

    def _send(self, status: int, message: str) -> None:
        if not self._has_sent:
            self._has_sent = True
            note = (bytes([status]) + message.encode(errors="replace"))[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0")
            with suppress(RuntimeError):  # the next rank may be gone
                sending = self._group.send([torch.tensor(list(note), dtype=torch.uint8)], self._next, 0)
                sending.wait(timedelta(seconds=_PATIENCE))
