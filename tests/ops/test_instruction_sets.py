"""The CPU kernels are compiled for the host's widest vectors, so the narrower ones need a run of their own."""

import os
import platform
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="torch chooses among instruction sets only on x86-64")
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_the_ops_are_right_with_narrower_vectors(capability, pytestconfig):
    selection = [
        "tests/ops/rnnt",
        "tests/ops/monotonic",
        "tests/ops/embedding_bag",
        "tests/ops/block_sparse",
        "tests/ops/attention",
        "-m",
        "not slow and not cuda",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *selection, "-k", "random_problems or masked or nan_in"],
        env=os.environ | {"ATEN_CPU_CAPABILITY": capability},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:]
