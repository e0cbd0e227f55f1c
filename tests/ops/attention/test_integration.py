"""The op under PyTorch's own machinery, and its errors."""

import functools
import itertools
import subprocess
import sys

import pytest
import torch

from seqtrain.ops import AttentionPattern, BlockSparseAttention, block_sparse_attention
from tests.ops.attention.cases import TWO_DTYPES, fixed, one_of_each_kind, problem, random_blocks, strided, window
from tests.ops.block_sparse.test_integration import EVERY_BACKEND, compiled


def test_gradcheck(device):
    for pattern in (fixed(4, 1), strided(3), random_blocks(16, 9, 20, density=1)):
        case = problem(device, pattern, 9, 20, torch.float64, heads=(2, 1), depth=2)
        case.options["lengths"] = torch.tensor([20, 14], device=device)
        assert torch.autograd.gradcheck(case.bind(), [x.requires_grad_() for x in case.leaves], fast_mode=True)


@pytest.mark.parametrize("kind", ["strided", "blocks"])
def test_opcheck(device, kind):
    pattern = strided(8) if kind == "strided" else random_blocks(16, 20, 40)
    rule = [1, 8, 0, 1, 0] if kind == "strided" else [3, 16, 0, 0, 0]
    case = problem(device, pattern, 20, 40, heads=(2, 1))
    case.q = case.q.transpose(1, 2).contiguous().transpose(1, 2)
    lengths = torch.tensor([40, 9], device=device) if kind == "strided" else None
    arguments = *(x.requires_grad_() for x in case.leaves), lengths, *pattern.tables(device), rule, 0.2
    torch.library.opcheck(torch.ops.seqtrain.block_sparse_attention, arguments)


@EVERY_BACKEND
@pytest.mark.parametrize("kind", ["fixed", "blocks"])
def test_compiles_once_for_all_lengths(device, backend, kind):
    pattern = fixed(16, 4) if kind == "fixed" else random_blocks(16, 100, 100, causal=True)
    op = compiled(block_sparse_attention, backend)
    for number, length in enumerate([40, 50, 77, 100]):
        case = problem(device, pattern, length, heads=(4, 2), lengths=[length, 9])
        expected = case.run()
        with torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"):
            assert all(map(torch.equal, case.run(op), expected))


@EVERY_BACKEND
def test_a_compiled_module_with_a_new_pattern_and_padded_heads(device, backend):
    case = problem(device, random_blocks(16, 30, 50), 30, 50, depth=20, scale=0.3)
    module = compiled(BlockSparseAttention(case.pattern, scale=0.3), backend)
    assert all(map(torch.equal, case.run(lambda q, k, v, *_, **__: module(q, k, v)), case.run()))


def test_the_module():
    case = problem("cpu", window(5), 20, lengths=[20, 7], scale=0.5)
    module = BlockSparseAttention(case.pattern, scale=0.5)
    assert torch.equal(module(*case.leaves, case.options["lengths"]), case.run()[0])
    assert repr(module) == "BlockSparseAttention(AttentionPattern.window(5))"
    assert not module.state_dict()


@pytest.mark.slow
def test_autocast(device):
    case = problem(device, fixed(16, 4), 40)
    case.v = case.v.bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        results = case.run()
    assert [x.dtype for x in results] == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    case.q, case.k = case.q.bfloat16(), case.k.bfloat16()
    assert all(torch.equal(ours.bfloat16(), theirs) for ours, theirs in zip(results, case.run(), strict=True))


def test_only_the_gradient_asked_for(device):
    case = problem(device, strided(8), 40)
    for index, expected in enumerate(case.run()[1:]):
        leaves = [x.detach().requires_grad_(position == index) for position, x in enumerate(case.leaves)]
        assert torch.equal(torch.autograd.grad(case.bind()(*leaves), leaves[index], case.upstream)[0], expected)


def test_a_pattern_first_used_in_inference_mode_can_train(device):
    with torch.inference_mode():
        pattern = random_blocks(16, 40, 40)
        problem(device, pattern, 40).bind()(*torch.randn(3, 1, 1, 40, 32, device=device))
    problem(device, pattern, 40).check()


def test_there_is_no_second_derivative():
    case = problem("cpu", window(5), 20)
    output = case.bind()(case.q.requires_grad_(), case.k, case.v)
    with pytest.raises(RuntimeError, match="block_sparse_attention has no second derivative"):
        torch.autograd.grad(output.sum(), case.q, create_graph=True)


@TWO_DTYPES
def test_results_repeat_bit_for_bit(device, dtype):
    length = 3000 if device.type == "cuda" else 400
    for pattern in one_of_each_kind(length, length):
        case = problem(device, pattern, length, dtype=dtype, batch=1, heads=(4, 1), depth=64)
        expected = case.run()
        assert all(all(map(torch.equal, case.run(), expected)) for _ in range(3))


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_threads_share_out_whole_and_split_key_heads(threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    for pattern, heads in itertools.product([fixed(48, 10), strided(24)], [(2, 1), (4, 4)]):
        problem("cpu", pattern, 203, batch=1, heads=heads).check()


@pytest.mark.cuda
@TWO_DTYPES
def test_a_cuda_graph_replays_bit_for_bit_with_new_inputs(dtype):
    for pattern in one_of_each_kind(300, 300):
        case = problem("cuda", pattern, 300, dtype=dtype, lengths=[300, 300])
        case.run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = case.run()
        for length in (170, 3):
            case.q.normal_()
            case.options["lengths"][1] = length
            graph.replay()
            assert all(map(torch.equal, captured, case.run()))


@pytest.mark.cuda
def test_runs_on_the_current_stream_and_never_waits_for_it():
    for pattern in one_of_each_kind(300, 300):
        case = problem("cuda", pattern, 300, dtype=torch.bfloat16, lengths=[300, 100])
        expected, q = case.run(), case.q
        case.q = torch.zeros_like(q)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # a kernel on any other stream would read q too early
            case.q.copy_(q)
            torch.cuda.set_sync_debug_mode("error")
            try:
                actual = case.run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
        assert all(map(torch.equal, actual, expected))


Q, K = torch.zeros(2, 4, 20, 32), torch.zeros(2, 2, 40, 32)
ARGUMENTS = {"q": Q, "k": K, "v": K, "pattern": window(4)}


def full_mask(*shape, causal=False):
    return {"pattern": AttentionPattern.from_blocks(torch.ones(shape, dtype=torch.bool), 16, causal)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q.long()}, "q must be float32"),
        ({"q": Q.numpy()}, "q must be a tensor, got .*ndarray"),
        ({"v": None}, "v must be a tensor, got .*NoneType"),
        ({"q": Q[0]}, r"q must be \(B, heads, length, head_dim\).*got shape \(4, 20, 32\)"),
        ({"q": Q[:, :3]}, "q has 3 heads, which is not a multiple of the 2 of k"),
        ({"k": K[:, :0]}, r"k must be .* with a head, got shape \(2, 0, 40, 32\)"),
        ({"k": K.half()}, "k is torch.float16, but q is torch.float32"),
        ({"k": K[:1]}, r"k must have shape \(2, 2, 40, 32\).*got \(1, 2, 40, 32\)"),
        ({"k": K[..., :8]}, r"k must have shape \(2, 2, 40, 32\).*got \(2, 2, 40, 8\)"),
        ({"v": K[:, :, :39]}, r"v must have shape \(2, 2, 40, 32\).*got \(2, 2, 39, 32\)"),
        ({"v": K.to("meta")}, "v is on meta, but q is on cpu"),
        (dict.fromkeys("qkv", torch.zeros(1, 1, 1, 129)), "head_dim of q must be from 1 to 128, got 129"),
        ({"q": Q[:, :, :1].expand(2, 4, 2**28 + 1, 32)}, "at most 268435456 positions, got 268435457 and 40"),
        ({"pattern": "window"}, "pattern must be an AttentionPattern"),
        (full_mask(2, 2), "pattern has 2 x 2 blocks of 16, but 20 queries and 40 keys need 2 x 3"),
        (full_mask(2, 2, causal=True), "pattern has 2 x 2 blocks of 16, but 20 queries and 40 keys need"),
        (full_mask(2, 2, 3), "pattern has a mask for 2 heads, but q has 4"),
        ({"lengths": [40, 40]}, "lengths must be an int32 or int64 tensor"),
        ({"lengths": torch.tensor([40])}, r"lengths must have shape \(2,\).*got \(1,\)"),
        ({"lengths": torch.tensor([40, 41])}, "lengths must be between 0 and the 40 keys, got 41"),
        ({"lengths": torch.tensor([-1, 40])}, "lengths must be between 0 and the 40 keys, got -1"),
        ({"lengths": torch.tensor([2**32, 40])}, "lengths must be .*got 4294967296"),
        ({"scale": float("nan")}, "scale must be a finite number or None, got nan"),
        ({"scale": torch.ones(())}, "scale must be a finite number or None"),
    ],
)
def test_errors(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        block_sparse_attention(**ARGUMENTS | changes)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("length", [-1, 9])
def test_a_bad_length_trips_a_device_assertion(length):
    program = f"""
import torch
from seqtrain.ops import AttentionPattern, block_sparse_attention
x, lengths = torch.zeros(1, 1, 8, 32, device="cuda"), torch.tensor([{length}], device="cuda")
print(block_sparse_attention(x, x, x, AttentionPattern.window(4), lengths=lengths).tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "lengths must" in result.stdout + result.stderr
