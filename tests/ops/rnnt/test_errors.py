import subprocess
import sys

import pytest
import torch

from seqtrain.ops import rnnt_align, rnnt_joint_align, rnnt_joint_loss, rnnt_lattice, rnnt_loss

TRANSCRIPTS = {"targets": [[1, 2], [3, 0]], "logit_lengths": [4, 3], "target_lengths": [2, 1]}
LOGITS = {"logits": torch.zeros(2, 4, 3, 5)}
JOINT = {"encoder": torch.zeros(2, 4, 8), "predictor": torch.zeros(2, 3, 8), "weight": torch.zeros(5, 8), "bias": None}
OPS = [(op, LOGITS) for op in (rnnt_loss, rnnt_align, rnnt_lattice)] + [
    (rnnt_joint_loss, JOINT),
    (rnnt_joint_align, JOINT),
]

BAD_VALUES = [
    ({"targets": [[1, 4], [3, 0]]}, "targets .*blank"),
    ({"targets": [[1, 5], [3, 0]]}, "targets .*vocabulary"),
    ({"targets": [[1, 2], [-1, 0]]}, "targets .*vocabulary"),
    ({"targets": [[1, 2**32 + 1], [3, 0]]}, "targets .*vocabulary"),
    ({"logit_lengths": [5, 3]}, "logit_lengths"),
    ({"logit_lengths": [4, -1]}, "logit_lengths"),
    ({"target_lengths": [2, 3]}, "target_lengths"),
    ({"target_lengths": [-2, 1]}, "target_lengths"),
]


def call(op, inputs, changes):
    arguments = {**inputs, **TRANSCRIPTS, **changes}
    return op(**{k: torch.as_tensor(v) if k in TRANSCRIPTS else v for k, v in arguments.items()})


@pytest.mark.parametrize(("op", "inputs"), OPS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *BAD_VALUES,
        ({"targets": [[1], [3]]}, r"targets must have shape \(2, 2\).*got \(2, 1\)"),
        ({"logit_lengths": [4]}, r"logit_lengths must have shape \(2,\).*got \(1,\)"),
        ({"target_lengths": [[2], [1]]}, r"target_lengths must have shape \(2,\).*got \(2, 1\)"),
        ({"target_lengths": [2.0, 1.0]}, "target_lengths must be an int32 or int64"),
        ({"logit_lengths": torch.zeros(2, dtype=torch.int32, device="meta")}, "logit_lengths is on meta"),
        ({"blank": 5}, "blank is 5, outside the vocabulary of 5"),
        ({"blank": 3, "durations": [0, 1]}, "blank is 3, outside the vocabulary of 3"),
        ({"durations": [0, 1, 1]}, "durations must be distinct"),
        ({"durations": [-1, 1]}, "durations must be distinct integers of at least 0"),
        ({"durations": [0]}, "durations must include one above 0"),
        ({"durations": []}, "durations must include one above 0"),
        ({"durations": range(17)}, "at most 16"),
        ({"durations": range(5)}, "no tokens"),
        ({"sigma": 0.1}, "sigma applies only with durations"),
    ],
)
def test_every_op_rejects(op, inputs, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(op, inputs, changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.zeros(4, 3, 5)}, r"logits must be .* got shape \(4, 3, 5\)"),
        ({"logits": torch.zeros(2, 4, 3, 5, dtype=torch.int64)}, "logits must be float32"),
        ({"logits": torch.zeros(2, 4, 5, 3).mT, "reuse_logits": True}, "reuse_logits needs contiguous"),
        ({"reduction": "average"}, "reduction must be"),
        ({"fastemit_lambda": -0.1}, "fastemit_lambda must be"),
        ({"delay_penalty": torch.nan}, "delay_penalty must be finite"),
        ({"predictor": torch.zeros(2, 3, 7)}, r"predictor must be \(2, U\+1, 8\).*got \(2, 3, 7\)"),
        ({"weight": torch.zeros(8, 5)}, r"weight must be \(V, 8\).*got \(8, 5\)"),
        ({"bias": torch.zeros(4)}, r"bias must have shape \(5,\).*got \(4,\)"),
        ({"weight": torch.zeros(5, 8).half()}, "weight is torch.float16, but encoder is torch.float32"),
        ({"activation": "gelu"}, "activation must be"),
        ({"dropout": 1.0}, "dropout must be"),
    ],
)
def test_a_loss_rejects(changes, message):
    is_joint = changes.keys() & {*JOINT, "activation", "dropout"}
    with pytest.raises((ValueError, TypeError), match=message):
        call(*((rnnt_joint_loss, JOINT) if is_joint else (rnnt_loss, LOGITS)), changes)


def test_a_second_derivative_is_refused():
    logits = LOGITS["logits"].clone().requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(call(rnnt_loss, {"logits": logits}, {}), logits, create_graph=True)


def test_the_registered_operator_refuses_a_second_derivative_too():
    logits = torch.nn.Parameter(LOGITS["logits"].clone())  # a subclass takes the operator's backward rule
    with pytest.raises(RuntimeError, match="rnnt_loss has no second derivative"):
        torch.autograd.grad(call(rnnt_loss, {"logits": logits}, {}), logits, create_graph=True)


def test_a_forward_mode_derivative_is_refused():
    with torch.autograd.forward_ad.dual_level():
        logits = torch.autograd.forward_ad.make_dual(LOGITS["logits"], LOGITS["logits"] + 1)
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            call(rnnt_loss, {"logits": logits}, {})


def test_functional_gradients_get_pytorchs_own_refusal():
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda logits: call(rnnt_loss, {"logits": logits}, {}))(LOGITS["logits"])


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "index"), [("rnnt_loss", 0), ("rnnt_joint_loss", 1), ("rnnt_joint_loss", 4), ("rnnt_align", 6)]
)
def test_a_bad_value_trips_a_device_assertion(op, index):
    """In a process of its own, because the assertion ends its use of the GPU."""
    changes, message = BAD_VALUES[index]
    shapes = [tuple(x.shape) for x in (JOINT if "joint" in op else LOGITS).values() if x is not None]
    program = f"""
import torch, seqtrain.ops
inputs = [torch.zeros(shape, device="cuda") for shape in {shapes}] + [None] * {"joint" in op}
transcripts = [torch.tensor(x, device="cuda") for x in {list({**TRANSCRIPTS, **changes}.values())}]
print(seqtrain.ops.{op}(*inputs, *transcripts).tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert f"{message.split()[0]} must" in result.stdout + result.stderr
    assert "device-side assert" in result.stderr
