"""The ops under PyTorch's own machinery, and their errors."""

import subprocess
import sys

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from seqtrain.ops import monotonic_alignment, monotonic_soft_attention
from tests.ops.comparison import relative_error, result_and_gradients

WINDOWS = pytest.mark.parametrize("chunk_size", [None, 3])


def attend(p, energy, lengths, chunk_size):
    alpha = monotonic_alignment(p, lengths, preserve_mass=True)
    return monotonic_soft_attention(alpha, energy, lengths, chunk_size=chunk_size)


def problem(device, dtype=torch.float32, shape=(2, 2, 3, 6)):
    torch.manual_seed(0)
    inputs = [torch.rand(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(2)]
    return inputs, torch.tensor([shape[-1], 4], device=device)


@WINDOWS
def test_gradcheck(device, chunk_size):
    inputs, lengths = problem(device, torch.float64)
    assert torch.autograd.gradcheck(lambda *x: attend(*x, lengths, chunk_size), inputs)


def test_the_saved_result_is_freed_and_guarded(device):
    (p, _), _ = problem(device)
    alpha = monotonic_alignment(p)
    alpha.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        alpha.sum().backward()
    storage = StorageWeakRef(monotonic_alignment(p).untyped_storage())
    assert storage.expired()


def test_opcheck(device):
    (p, energy), lengths = problem(device)
    torch.library.opcheck(torch.ops.seqtrain.monotonic_alignment, (p, lengths, True))
    torch.library.opcheck(torch.ops.seqtrain.monotonic_soft_attention, (p, energy, None, 2))


@WINDOWS
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_without_a_graph_break(device, chunk_size, backend):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    for shape in [(2, 2, 3, 6), (2, 3, 5, 11)]:
        inputs, lengths = problem(device, shape=shape)
        upstream = torch.randn(shape)
        results = [
            result_and_gradients(lambda *x, f=f, lengths=lengths: f(*x, lengths, chunk_size), inputs, upstream)
            for f in (compiled, attend)
        ]
        assert max(relative_error(*pair) for pair in zip(*results, strict=True)) < 1e-6


def test_autocast_runs_in_float32(device):
    inputs, lengths = problem(device, torch.bfloat16)
    with torch.autocast(device.type, torch.bfloat16):
        beta = attend(*inputs, lengths, None)
    assert beta.dtype == torch.float32
    assert torch.equal(beta, attend(*(x.float() for x in inputs), lengths, None))


@WINDOWS
@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_inputs(device, shape, chunk_size):
    inputs = [torch.zeros(shape, device=device)] * 2
    results = result_and_gradients(lambda *x: attend(*x, None, chunk_size), inputs, inputs[0])
    assert [x.shape for x in results] == [shape] * 3


@pytest.mark.cuda
@WINDOWS
def test_a_cuda_graph_replays_bit_for_bit_with_new_lengths(chunk_size):
    inputs, lengths = problem("cuda", shape=(2, 4, 30, 700))
    upstream = torch.randn_like(inputs[0])

    def step():
        return result_and_gradients(lambda *x: attend(*x, lengths, chunk_size), inputs, upstream)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    lengths.fill_(50)
    graph.replay()
    assert all(torch.equal(a, b) for a, b in zip(captured, step(), strict=True))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"p": torch.zeros(3, 6)}, r"p_choose must be \(B, target, source\).*got shape \(3, 6\)"),
        ({"p": torch.zeros(2, 3, 6, dtype=torch.int32)}, "p_choose must be float32"),
        ({"energy": torch.zeros(2, 3, 5)}, r"energy must have shape \(2, 3, 6\).*got \(2, 3, 5\)"),
        ({"energy": torch.zeros(2, 3, 6).half()}, "energy is torch.float16, but alpha is torch.float32"),
        ({"lengths": torch.tensor([6])}, r"source_lengths must have shape \(2,\).*got \(1,\)"),
        ({"lengths": [6, 4]}, "source_lengths must be an int32 or int64 tensor"),
        ({"lengths": torch.tensor([6, 7])}, r"source_lengths\[1\] is 7, outside 0 to 6"),
        ({"lengths": torch.tensor([-1, 6])}, r"source_lengths\[0\] is -1"),
        ({"chunk_size": 0}, "chunk_size must be None or an integer of at least 1"),
    ],
)
def test_errors(changes, message):
    arguments = {"p": torch.zeros(2, 3, 6), "energy": torch.zeros(2, 3, 6), "lengths": None, "chunk_size": None}
    with pytest.raises((ValueError, TypeError), match=message):
        attend(**arguments | changes)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_bad_length_trips_a_device_assertion():
    program = """
import torch, seqtrain.ops
print(seqtrain.ops.monotonic_alignment(torch.zeros(1, 2, 3).cuda(), torch.tensor([4]).cuda()).tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "source_lengths must" in result.stdout + result.stderr
