"""The ops under PyTorch's own machinery."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seqtrain.ops import rnnt_align, rnnt_joint_align, rnnt_joint_loss, rnnt_lattice, rnnt_loss
from tests.ops.comparison import relative_error, result_and_gradients
from tests.ops.rnnt.cases import TDT, joint_case, logit_case

OPS = torch.ops.seqtrain
KINDS = pytest.mark.parametrize("options", [{}, TDT], ids=["rnnt", "tdt"])
LOSSES = pytest.mark.parametrize("op", [rnnt_loss, rnnt_joint_loss])


def problem(op, device, dtype=torch.float32, frames=(5, 4), labels=(2, 3), tokens=6, hidden=8, durations=None):
    """An op's floating inputs and its transcripts."""
    if op is rnnt_loss:
        case = logit_case(device, frames, labels, tokens, dtype, durations=durations)
    else:
        case = joint_case(device, frames, labels, tokens, hidden, dtype, durations=durations)
    return [x.nan_to_num().requires_grad_() for x in case[:-3]], case[-3:]


@LOSSES
@KINDS
def test_gradcheck(device, op, options):
    inputs, rest = problem(op, device, torch.float64, durations=options.get("durations"))
    assert torch.autograd.gradcheck(lambda *x: op(*x, *rest, reduction="none", delay_penalty=0.1, **options), inputs)


@pytest.mark.parametrize(("reduction", "durations"), [("none", []), ("mean", [0, 1, 2])])
def test_opcheck(device, reduction, durations):
    (logits,), rest = problem(rnnt_loss, device, durations=durations)
    torch.library.opcheck(
        OPS.rnnt_loss, (logits, *rest, 5, -1.0, reduction, True, 0.0, 0.0, durations, 0.0, True, False)
    )
    for op in (OPS.rnnt_lattice, OPS.rnnt_align):
        torch.library.opcheck(op, (logits.detach(), *rest, 5, durations, 0.0))
    inputs, rest = problem(rnnt_joint_loss, device, durations=durations)
    seed = torch.tensor(3, device=device)
    torch.library.opcheck(
        OPS.rnnt_joint_loss, (*inputs, seed, *rest, 5, False, 0.1, -1.0, reduction, 0.0, 0.0, durations, 0.0, True)
    )
    torch.library.opcheck(OPS.rnnt_joint_align, (*(x.detach() for x in inputs), *rest, True, 5, durations, 0.0))


@LOSSES
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_without_a_graph_break(device, op, backend):
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, backend=backend)
    for frames, labels, hidden in [((5, 4), (2, 3), 8), ((9, 4, 7), (4, 1, 0), 11)]:
        inputs, rest = problem(op, device, frames=frames, labels=labels, hidden=hidden, durations=TDT["durations"])
        results = [
            result_and_gradients(lambda *x, f=f, rest=rest: f(*x, *rest, **TDT), inputs, torch.tensor(0.7))
            for f in (compiled, op)
        ]
        for actual, expected in zip(*results, strict=True):
            assert relative_error(actual, expected) < 1e-6


def test_alignments_and_dropout_compile(device):
    (logits,), rest = problem(rnnt_loss, device)
    inputs, _ = problem(rnnt_joint_loss, device)

    def everything():
        torch_results = rnnt_align(logits, *rest), *rnnt_lattice(logits, *rest), rnnt_joint_align(*inputs, *rest)
        return *torch_results, rnnt_joint_loss(*inputs, *rest, dropout=0.5)

    results = []
    for function in (torch.compile(everything, fullgraph=True, backend="aot_eager"), everything):
        torch.manual_seed(0)
        results.append(function())
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_autocast(device):
    inputs, rest = problem(rnnt_joint_loss, device)
    with torch.autocast(device.type, torch.bfloat16):
        cost = rnnt_joint_loss(inputs[0].bfloat16(), *inputs[1:], *rest)
        assert rnnt_loss(*problem(rnnt_loss, device, torch.bfloat16)[0], *rest).dtype == torch.float32
        cost.backward()
    assert cost == rnnt_joint_loss(*(x.bfloat16() for x in inputs), *rest)
    assert [x.dtype for x in (cost, *(x.grad for x in inputs))] == [torch.float32] * 5


@LOSSES
def test_no_gradient_work_when_none_is_needed(device, op):
    class Outputs(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function in (OPS.rnnt_loss.default, OPS.rnnt_joint_loss.default):
                cell_gradients.append(result[1].numel())
            return result

    cell_gradients = []
    inputs, rest = problem(op, device)
    with Outputs():
        costs = [op(*inputs, *rest), op(*(x.detach() for x in inputs), *rest)]
        with torch.no_grad():
            costs.append(op(*inputs, *rest))
    assert costs[0] == costs[1] == costs[2]
    assert cell_gradients[0] > 0
    assert cell_gradients[1:] == [0, 0]


@LOSSES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_repeat_bit_for_bit(device, op, dtype):
    inputs, rest = problem(op, device, dtype, [90, 70, 85, 40], [30, 22, 9, 25], 300, 160)
    first, *others = (result_and_gradients(lambda *x: op(*x, *rest), inputs, torch.ones(())) for _ in range(3))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.cuda
@LOSSES
def test_a_cuda_graph_replays_with_new_values_and_lengths(op):
    inputs, (targets, frames, labels) = problem(op, "cuda", torch.bfloat16, [40, 40], [12, 12], 50, 32)
    upstream = torch.ones((), device="cuda")

    def step():
        return result_and_gradients(lambda *x: op(*x, targets, frames, labels), inputs, upstream)

    frames.fill_(7)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    inputs[0].detach().normal_()
    frames.copy_(torch.tensor([40, 31]))
    labels.copy_(torch.tensor([5, 12]))
    graph.replay()
    assert all(torch.equal(a, b) for a, b in zip(captured, step(), strict=True))
