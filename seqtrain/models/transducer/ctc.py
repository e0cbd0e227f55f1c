"""The CTC loss (Graves et al., 2006) on the transducer's lattice. PyTorch's own waits for the GPU to read the lengths.

A path passes through the states blank, label 1, blank, ..., label U, blank. Staying in a state takes a frame, as the
transducer's blank does. Moving on takes a frame if it enters a label, or the blank between two equal labels, and
otherwise none. A transducer's move never takes one, so row t of state s stands for frame t + (frames that the moves
up to s have taken).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from seqtrain import ops
from seqtrain.models.padding import padding_mask


def ctc_costs(log_probs: Tensor, targets: Tensor, frame_counts: Tensor, target_lengths: Tensor) -> Tensor:
    """Each item's negative log-likelihood, or +inf if it has no path. `log_probs` (B, T, V) end with the blank's."""
    items, frames, classes = log_probs.shape
    blanks = torch.full_like(targets, classes - 1)
    symbols = F.pad(torch.stack([blanks, targets], dim=2).flatten(1), (0, 2), value=classes - 1)
    repeats = (targets == targets.roll(-1, 1)) & ~padding_mask(target_lengths - 1, targets.shape[1])
    move_takes = F.pad(torch.stack([torch.ones_like(repeats), repeats], dim=2).flatten(1), (0, 1))
    taken = move_takes.cumsum(1) - move_takes.long()

    last_states = 2 * target_lengths
    spare_frames = frame_counts - taken.gather(1, last_states[:, None])[:, 0]
    # The transducer's last stay falls on the frame after the end, and must cost nothing.
    log_probs = F.pad(log_probs, (0, 0, 0, 1)).masked_fill(padding_mask(frame_counts, frames + 1)[:, :, None], 0.0)
    cell_frames = (torch.arange(frames + 1, device=targets.device)[:, None] + taken[:, None]).clamp(max=frames)
    entries = cell_frames[..., None] * classes + symbols.unfold(1, 2, 1)[:, None]
    arcs = log_probs.flatten(1).gather(1, entries.flatten(1)).view(entries.shape)  # staying, then moving on
    arcs = arcs.where(F.pad(move_takes[:, None, :, None], (1, 0), value=True), 0.0)

    moves, rows = targets.new_ones(items, 2 * targets.shape[1]), spare_frames.clamp(min=0) + 1
    costs = ops.rnnt_loss(arcs, moves, rows, last_states, blank=0, reduction="none", fused_log_softmax=False)
    return costs.masked_fill(spare_frames < 0, torch.inf)
