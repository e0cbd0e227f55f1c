"""Runs every CUDA kernel under NVIDIA's compute-sanitizer. As a program, this file is the workload."""

import functools
import os
import shutil
import subprocess
import sys

import pytest
import torch

from seqtrain import ops
from seqtrain.ops.block_sparse.layout import BLOCK_SIZES
from tests.ops.attention import cases as attention
from tests.ops.block_sparse import cases as block_sparse
from tests.ops.comparison import DTYPES, result_and_gradients
from tests.ops.embedding_bag.cases import MANY_LOOKUPS, POOLINGS, problem
from tests.ops.rnnt.cases import TDT, joint_case, logit_case

MODULE = "tests.ops.test_sanitizer"


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_kernels_are_clean(tool, pytestconfig):
    run_every_kernel()  # builds here, since the sanitizer would slow the compilers too
    # initcheck must see torch's kernels write the inputs.
    only_ours = [] if tool == "initcheck" else ["--kernel-name", "kns=seqtrain"]
    options = [*only_ours, "--num-cuda-barriers", "1024", "--error-exitcode", "1"]  # it guesses too few barriers
    result = subprocess.run(
        ["compute-sanitizer", "--tool", tool, *options, sys.executable, "-m", MODULE],
        # Without the cache, each tensor is an allocation of its own, whose bounds the sanitizer knows.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[:5000] + result.stderr[-2000:]
    assert "SUMMARY: 0 " in result.stdout


def differentiate(op, inputs, *others, **options):
    results = result_and_gradients(lambda *x: op(*x, *others, **options).sum(), inputs, torch.ones(()))
    assert all(result.to_dense().isfinite().all() for result in results)


def run_transducer_kernels(dtype):
    for frames, labels, tokens, hidden, options in [
        ([21, 1, 9], [[7, 0], [2, 3], [5, 5]], 261, 136, TDT),
        ([13, 5], [4, 9], 29, 320, {}),
        ([7], [520], 3, 8, {}),
        ([9, 4], [3, 2], 5, 8, {"durations": [0, 1, 7]}),
    ]:
        logits, *rest = logit_case("cuda", frames, labels, tokens, dtype, durations=options.get("durations"))
        differentiate(ops.rnnt_loss, [logits], *rest, **options)
        ops.rnnt_align(logits, *rest, **options)
        case = joint_case("cuda", frames, labels, tokens, hidden, dtype, durations=options.get("durations"))
        joint = {"activation": "tanh"} if options else {"activation": "relu", "dropout": 0.1}
        differentiate(ops.rnnt_joint_loss, case[:4], *case[4:], **joint, **options)


def run_monotonic_kernels(dtype):
    for sources in (5, 264, 4099):
        inputs = torch.rand(2, 2, 3, sources, device="cuda", dtype=dtype)
        lengths = torch.tensor([sources, 3], device="cuda")
        differentiate(ops.monotonic_alignment, inputs[:1], lengths, preserve_mass=True)
        for chunk_size in (None, 2, 4, 7, 9, 700):
            differentiate(ops.monotonic_soft_attention, inputs, lengths, chunk_size=chunk_size)


def run_embedding_bag_kernels(dtype):
    for sizes, dim, options in [([3, 0, 700, 17], 264, {"spare": 40}), ((9, 5), 7, {"padding_idx": 1})]:
        for pooling in POOLINGS:
            case = problem("cuda", sizes, 300, dim, pooling, dtype, skew=9, **options)
            differentiate(case.bind(ops.embedding_bag), case.leaves)
        case = problem("cuda", sizes, 300, dim, dtype=dtype, skew=9, scale_grad_by_freq=True, **options)
        differentiate(case.bind(ops.embedding_bag, sparse=True), case.leaves)
        differentiate(functools.partial(case.bind(ops.embedding_bag), case.table), [case.weights])
    case = problem("cuda", (MANY_LOOKUPS // 8, 8), 300, 4, dtype=dtype)
    differentiate(case.bind(ops.embedding_bag), case.leaves)


def run_block_sparse_kernels(dtype):
    for size in BLOCK_SIZES:
        layout = block_sparse.layout_of(size, kind="holes")
        for tokens, storage, gate in [(7, "contiguous", None), (300, "strided", "fixed"), (136, "first", "trained")]:
            case = block_sparse.problem("cuda", layout, tokens, dtype, gate=gate, storage=[storage] * 2)
            results = [*case.run(), ops.block_sparse_weight_grad([case.x] * 9, [case.dy] * 9, layout, gate=case.gate)]
            assert all(result.isfinite().all() for result in results)
        for storage in (["contiguous"] * 2, ["first"] * 2):  # initcheck faults torch's own long sum for a bias
            block_sparse.problem("cuda", layout, block_sparse.MANY_TOKENS, dtype, bias=False, storage=storage).run()


def run_attention_kernels(dtype):
    for depth, queries, keys, lengths in [(32, 150, 150, [150, 70]), (64, 70, 131, None), (128, 80, 67, [0, 66])]:
        for pattern in [*attention.one_of_each_kind(queries, keys), attention.fixed(12, 8)]:
            case = attention.problem("cuda", pattern, queries, keys, dtype, heads=(2, 1), depth=depth, lengths=lengths)
            assert all(result.isfinite().all() for result in case.run())


def run_every_kernel():
    for dtype in DTYPES:
        run_transducer_kernels(dtype)
        run_monotonic_kernels(dtype)
        run_embedding_bag_kernels(dtype)
        run_block_sparse_kernels(dtype)
        run_attention_kernels(dtype)
    # Enough tiles that each persistent block takes several.
    case = joint_case("cuda", [70, 60], [40, 33], 1100, 128, torch.bfloat16)
    differentiate(ops.rnnt_joint_loss, case[:4], *case[4:])
    torch.cuda.synchronize()


if __name__ == "__main__":
    run_every_kernel()
