"""Fixtures that the whole suite shares."""

import os
from pathlib import Path

import pytest
import torch


def pytest_configure() -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the workers, whose idle threads would stall each other


def pytest_itemcollected(item: pytest.Item) -> None:
    """Each type is a build of its own, and the CPU computes the 16-bit ones with float32's code."""
    if "float16" in item.name and not item.get_closest_marker("cuda"):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request: pytest.FixtureRequest) -> torch.device:
    """Runs the test once on the CPU and once on the GPU."""
    return torch.device(request.param)


@pytest.fixture(scope="session")
def test_data(pytestconfig: pytest.Config) -> Path:
    """The folder of corpora and test vectors that are too large for the repository."""
    setting = os.environ.get("SEQTRAIN_TEST_DATA")
    if not setting:
        pytest.skip("set SEQTRAIN_TEST_DATA to the folder of test corpora and vectors")
    # Relative to where pytest started, as a test may have changed directory since.
    folder = (pytestconfig.invocation_params.dir / setting).resolve()
    if not folder.is_dir():
        pytest.fail(f"SEQTRAIN_TEST_DATA names {folder}, which is not a folder")
    return folder
