"""Index tables that are computed once on the CPU and read by kernels on any device."""

import torch
from torch import Tensor

CPU = torch.device("cpu")


class DeviceTables:
    """Make the tables outside inference mode, or autograd cannot save them."""

    def __init__(self, *tables: Tensor) -> None:
        self._copies = {CPU: tables}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        """Only the first call for a device copies anything."""
        if device in self._copies:
            return self._copies[device]
        with torch.inference_mode(False):
            copies = tuple(table.to(device) for table in self._copies[CPU])
        if type(copies[0]) is Tensor:  # rather than a tracer's stand-in
            self._copies[device] = copies
        return copies
