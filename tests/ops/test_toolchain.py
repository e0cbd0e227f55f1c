"""Finding the compilers and choosing their flags. Nothing here builds."""

import platform
import sys

import pytest
import torch

from seqtrain.ops import compiler_flags, jit, toolchain
from tests.ops.fake_tools import forget_lookups, write_program


@pytest.fixture(autouse=True)
def fresh_lookups():
    forget_lookups()
    yield
    forget_lookups()


def test_aarch64_gets_no_x86_flags(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
    flags = compiler_flags.cpu_flags(()).cxx
    assert "-DCPU_CAPABILITY=DEFAULT" in flags
    assert not [flag for flag in flags if flag.startswith("-m")]


@pytest.fixture
def no_toolkit(tmp_path, monkeypatch):
    """A host with a CUDA 13 build of torch and no nvcc. Its NVIDIA wheels live in tmp_path/nvidia."""
    monkeypatch.setenv("CXX", str(toolchain.find_cxx().path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(toolchain, "SYSTEM_CUDA_HOME", tmp_path / "system")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    (tmp_path / "nvidia").mkdir()
    (tmp_path / "nvidia" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)


def install_fake_toolkit(home, major=13):
    (home / "include").mkdir(parents=True)
    (home / "include" / "cuda_runtime.h").touch()
    version = f"-D__CUDACC_VER_MAJOR__={major} -D__CUDACC_VER_MINOR__=0 -D__CUDACC_VER_BUILD__=88"
    return write_program(home / "bin" / "nvcc", f"echo '#$ _HERE_={home}/bin'; echo '#$ gcc {version}'")


@pytest.mark.usefixtures("no_toolkit")
def test_nvcc_is_sought_in_cuda_home_then_wheels_then_path_then_the_system(tmp_path, monkeypatch):
    homes = [tmp_path / name for name in ("chosen", "nvidia/cu13", "wrapped", "system")]
    compilers = [install_fake_toolkit(home) for home in homes]
    monkeypatch.setenv("CUDA_HOME", str(homes[0]))
    write_program(tmp_path / "bin" / "nvcc", f'exec {compilers[2]} "$@"')
    for home, nvcc in zip(homes, compilers, strict=True):
        forget_lookups()
        assert toolchain.find_cuda_toolkit().home == home
        nvcc.unlink()


@pytest.mark.usefixtures("no_toolkit")
def test_no_matching_nvcc_says_what_to_install(tmp_path):
    install_fake_toolkit(tmp_path / "system", major=12)
    with pytest.raises(jit.BuildError, match=r'(?s)pip install "\.\[cuda\]".*is version 12\.0\.88, not 13'):
        toolchain.find_cuda_toolkit()


def test_torch_without_cuda_is_explained(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(jit.BuildError, match="built without CUDA"):
        toolchain.find_cuda_toolkit()
