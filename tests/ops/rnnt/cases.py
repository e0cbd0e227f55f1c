"""Random problems with NaN in their padding, and comparisons with the float64 reference."""

import torch

from seqtrain.ops import rnnt_joint_loss, rnnt_loss
from seqtrain.ops.rnnt import reference
from seqtrain.ops.rnnt.joint import draw_dropout_seed
from tests.ops.comparison import assert_matches, is_padding

TDT = {"durations": [0, 1, 2, 3, 4], "sigma": 0.05}


def transcripts(device, frames, labels, tokens, blank=-1, padding=0, index_dtype=torch.int32):
    """`labels` is a length for each utterance, or a list of them for its hypotheses. Padded targets are invalid."""
    frames, labels = torch.tensor(frames), torch.tensor(labels)
    targets = torch.randint(tokens - 1, (*labels.shape, int(labels.max()) + padding))
    targets += targets >= blank % tokens
    targets[is_padding(labels, targets.shape[-1])] = 1_000_000
    return tuple(tensor.to(device, index_dtype) for tensor in (targets, frames, labels))


def logit_case(device, frames, labels, tokens, dtype=torch.float32, *, durations=None, scale=2.0, seed=0, **layout):
    torch.manual_seed(seed)
    targets, frame_lengths, label_lengths = transcripts(device, frames, labels, tokens, **layout)
    size, positions = max(frames) + layout.get("padding", 0), targets.shape[-1] + 1
    logits = scale * torch.randn(*label_lengths.shape, size, positions, tokens + len(durations or ()), device=device)
    late = is_padding(frame_lengths.view(-1, *[1] * (label_lengths.dim() - 1)), size)
    logits[late[..., None] | is_padding(label_lengths + 1, positions)[..., None, :]] = torch.nan
    return logits.to(dtype), targets, frame_lengths, label_lengths


def joint_case(device, frames, labels, tokens, hidden, dtype=torch.float32, *, durations=None, seed=0, **layout):
    torch.manual_seed(seed)
    targets, frame_lengths, label_lengths = transcripts(device, frames, labels, tokens, **layout)
    encoder = torch.randn(len(frames), max(frames) + layout.get("padding", 0), hidden, device=device)
    predictor = torch.randn(*label_lengths.shape, targets.shape[-1] + 1, hidden, device=device)
    encoder[is_padding(frame_lengths, encoder.shape[1])] = torch.nan
    predictor[is_padding(label_lengths + 1, predictor.shape[-2])] = torch.nan
    weight = torch.randn(tokens + len(durations or ()), hidden, device=device) / hidden**0.5
    bias = torch.randn(len(weight), device=device)
    return *(tensor.to(dtype) for tensor in (encoder, predictor, weight, bias)), targets, frame_lengths, label_lengths


def check_loss(case, bound=None, **options):
    logits, *rest = case
    return assert_matches(
        lambda x: rnnt_loss(x, *rest, reduction="none", **options),
        lambda x: reference.rnnt_costs(x, *rest, **options),
        [logits],
        rest[-1].shape,
        bound,
    )


def check_joint(case, bound=None, *, activation="tanh", dropout=0.0, **options):
    inputs, rest = case[:4], case[4:]
    torch.manual_seed(7)
    seed = int(draw_dropout_seed(inputs[0].device))
    torch.manual_seed(7)
    joint = {"activation": activation, "dropout": dropout}
    return assert_matches(
        lambda *x: rnnt_joint_loss(*x, *rest, reduction="none", **joint, **options),
        lambda *x: reference.rnnt_costs(reference.joint_logits(*x, **joint, seed=seed), *rest, **options),
        inputs,
        rest[-1].shape,
        bound,
    )


# (frames, labels, layout) that both losses must handle.
SHAPES = {
    "odd sizes": ([13, 7, 10], [4, 6, 1], {}),
    "one frame": ([1, 1], [3, 0], {}),
    "an empty transcript": ([5, 6], [0, 3], {}),
    "only empty transcripts": ([4, 2, 1], [0, 0, 0], {}),
    "more labels than frames": ([3, 2], [11, 7], {}),
    "extra padding": ([6, 9], [3, 2], {"padding": 5}),
    "int64": ([6, 9], [3, 2], {"index_dtype": torch.int64}),
    "hypotheses": ([11, 6], [[3, 0, 5], [2, 4, 4]], {}),
}

OPTIONS = {
    "clamp": {"clamp": 0.05},
    "fastemit": {"fastemit_lambda": 0.3},
    "delay penalty": {"delay_penalty": 0.2},
    "tdt": TDT,
    "tdt without zero": {"durations": [2, 1]},
    "tdt with gaps": {"durations": [0, 1, 3, 50]},
    "tdt with many": {"durations": list(range(16)), "sigma": 0.02},
    "everything": {"clamp": 0.1, "fastemit_lambda": 0.1, "delay_penalty": -0.1, **TDT},
}
