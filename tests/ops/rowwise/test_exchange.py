import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.ops.comparison import BOUNDS, relative_error
from tests.ops.rowwise.ranks import exchanged_gradients, process_group, tables_with_gradients, trained_weights


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, pytestconfig):
    trained_weights("cpu")  # builds the op, which could outlast the ranks' patience
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.ops.rowwise.ranks", folder]
    options = {"cwd": pytestconfig.rootpath, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def assert_are_means(gradients, ranks, device):
    own = [tables_with_gradients(rank, device, torch.float32) for rank in range(ranks)]
    for (rows, actual), tables in zip(gradients, 2 * list(zip(*own, strict=True)), strict=True):
        terms = (table.grad.to_dense() for table in tables if table.grad is not None)
        expected = sum(terms, torch.zeros_like(tables[0])) / ranks
        assert torch.equal(rows, expected.any(1).nonzero().T)
        assert relative_error(actual, expected) < BOUNDS[actual.dtype]


def test_both_ranks_get_the_same_bits(two_ranks):
    assert_close(*two_ranks, rtol=0, atol=0)


def test_the_gradient_is_the_mean_over_the_ranks(two_ranks):
    assert_are_means(two_ranks[0]["gradients"], 2, "cpu")


def test_two_ranks_train_as_one_process_does_on_the_global_batch(two_ranks):
    assert_close(two_ranks[0]["weights"], trained_weights("cpu"))


@pytest.mark.cuda
def test_nccl_takes_the_same_code(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with process_group("nccl", tmp_path, 0, 1):
        assert_are_means(exchanged_gradients(0, "cuda"), 1, "cuda")
        assert_close(trained_weights("cuda", ranks=1), trained_weights("cuda"))
