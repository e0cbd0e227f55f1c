import pytest
import torch
from torch.nn import functional as F

from seqtrain.models.padding import padding_mask
from seqtrain.models.transducer.ctc import ctc_costs


@pytest.mark.parametrize(("frames", "labels", "classes"), [(1, 0, 2), (1, 1, 3), (6, 5, 3), (9, 4, 2), (70, 40, 11)])
def test_it_equals_pytorchs(device, frames, labels, classes):
    """Small alphabets give repeats, and items that just fit or just do not."""
    torch.manual_seed(frames)
    logits = torch.randn(40, frames, classes, dtype=torch.float64, requires_grad=True)
    targets, upstream = torch.randint(classes - 1, (40, labels)), torch.randn(40, dtype=torch.float64)
    frame_counts, target_lengths = torch.randint(1, frames + 1, (40,)), torch.randint(labels + 1, (40,))
    log_probs = logits.log_softmax(-1)
    arguments = log_probs.transpose(0, 1), targets, frame_counts, target_lengths, classes - 1, "none"
    expected = F.ctc_loss(*arguments)
    (expected_gradient,) = torch.autograd.grad(F.ctc_loss(*arguments, True), logits, upstream, retain_graph=True)

    padded = log_probs.masked_fill(padding_mask(frame_counts, frames)[:, :, None], torch.nan)
    actual = ctc_costs(*(tensor.to(device) for tensor in (padded, targets, frame_counts, target_lengths))).cpu()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits, upstream)[0], expected_gradient)
