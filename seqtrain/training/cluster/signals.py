"""Ctrl-C, SIGTERM and Slurm's warning of its time limit."""

import logging
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from seqtrain.data.errors import Stopped
from seqtrain.data.loader import STOP_SIGNALS
from seqtrain.training.cluster import ranks

log = logging.getLogger(__name__)


class StopSignals:
    """A signal raises `Stopped`. While there is work to save it waits in `received`, unless it is a second Ctrl-C."""

    def __init__(self) -> None:
        self.are_deferred = False
        self.received = 0

    @contextmanager
    def handled(self) -> Iterator[None]:
        with ExitStack() as restore:
            for number in STOP_SIGNALS:
                restore.callback(signal.signal, number, signal.signal(number, self._handle))
            try:
                yield
            except Stopped as stop:
                if stop.signal == signal.SIGUSR1 and ranks.rank() == 0:
                    _requeue()
                raise

    def _handle(self, number: int, frame: object) -> None:
        if not self.are_deferred or self.received == number == signal.SIGINT:
            self.are_deferred = True  # a launcher may repeat the signal during the way out
            raise Stopped(number)
        self.received = self.received or number


def _requeue() -> None:
    if job := os.environ.get("SLURM_JOB_ID"):
        log.info("Requeueing Slurm job %s", job)
        subprocess.run(["scontrol", "requeue", job], check=False)
