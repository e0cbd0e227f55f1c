"""Finds the programs that build the ops: a C++ compiler, nvcc and ninja."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

SYSTEM_CUDA_HOME = Path("/usr/local/cuda")


class BuildError(RuntimeError):
    """An op cannot be built: a tool is missing, or the compiler failed."""


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str


@dataclass(frozen=True)
class CudaToolkit:
    home: Path
    nvcc: Compiler
    include_folder: Path


@functools.cache
def find_cxx() -> Compiler:
    """The compiler that torch builds with: $CXX, or else c++."""
    name = os.environ.get("CXX", "c++")
    path = shutil.which(name)
    if path is None:
        origin = "named by CXX" if "CXX" in os.environ else "on PATH"
        raise BuildError(
            f"seqtrain compiles its ops on first use, but found no C++ compiler {name!r} {origin}. Install g++ "
            "(`apt install g++`, `dnf install gcc-c++` or `conda install cxx-compiler`), or set CXX to its path."
        )
    return Compiler(Path(path).absolute(), _output_of(path, "--version").partition("\n")[0])


@functools.cache
def find_cuda_toolkit() -> CudaToolkit:
    """The first toolkit of torch's major CUDA version. Any other would link a runtime that torch did not load."""
    if torch.version.cuda is None:
        raise BuildError(f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch.")
    major = int(torch.version.cuda.partition(".")[0])
    rejections = []
    for nvcc in dict.fromkeys(_nvcc_candidates(major)):
        try:
            return _inspect_toolkit(nvcc, major)
        except BuildError as rejection:
            rejections.append(f"\n  {rejection}")
    remedy = f"Install the CUDA {major} toolkit and set CUDA_HOME to it"
    if major >= 13:  # NVIDIA's earlier wheels hold ptxas alone
        remedy = f'Run `pip install ".[cuda]"` in seqtrain\'s source folder, or install the CUDA {major} toolkit'
    raise BuildError(
        f"seqtrain compiles its GPU ops on first use, but found no nvcc for torch's CUDA {torch.version.cuda}. "
        f"{remedy}.{''.join(rejections)}"
    )


def find_ninja() -> Path:
    """The ninja that was installed with this package, which is not on PATH in an unactivated environment."""
    path = None
    if importlib.util.find_spec("ninja"):
        path = shutil.which("ninja", path=importlib.import_module("ninja").BIN_DIR)
    path = path or shutil.which("ninja")
    if path is None:
        raise BuildError("seqtrain builds its ops with ninja, but found none. Run `pip install ninja`.")
    return Path(path)


def _nvcc_candidates(major: int) -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        yield Path(home, "bin", "nvcc").absolute()
    wheels = importlib.util.find_spec("nvidia")
    wheel_folders = (wheels and wheels.submodule_search_locations) or ()
    in_wheels = [f"{folder}/cu{major}/bin/nvcc" for folder in wheel_folders]
    for program in (*in_wheels, "nvcc", f"{SYSTEM_CUDA_HOME}/bin/nvcc"):
        if path := shutil.which(program):
            yield Path(path).resolve()


def _inspect_toolkit(nvcc: Path, major: int) -> CudaToolkit:
    # A dry run prints nvcc's version and its own idea of where it lives, which sees through wrapper scripts.
    plan = _output_of(nvcc, "--dryrun", "--preprocess", f"-ccbin={find_cxx().path}", "--x=cu", os.devnull)
    version = ".".join(re.findall(r"-D__CUDACC_VER_(?:MAJOR|MINOR|BUILD)__=(\d+)", plan)[:3])
    if not version.startswith(f"{major}."):
        raise BuildError(f"{nvcc} is version {version or 'unknown'}, not {major}.x")
    here = re.search(r"^#\$ _HERE_=(.+)$", plan, re.MULTILINE)
    home = (Path(here[1]) if here else nvcc.parent).parent
    # Distributions put the headers with the system's, away from nvcc.
    for folder in (home / "include", *map(Path, re.findall(r'"-I([^"]+)"', plan)), nvcc.parents[1] / "include"):
        if (folder / "cuda_runtime.h").is_file():
            return CudaToolkit(home, Compiler(home / "bin" / "nvcc", version), folder)
    raise BuildError(f"{nvcc} has no cuda_runtime.h beside it")


def _output_of(program: str | Path, *arguments: str) -> str:
    try:
        # The output goes into the cache key, so it must not depend on the user's language.
        return subprocess.check_output(
            [program, *arguments], stderr=subprocess.STDOUT, text=True, env={**os.environ, "LC_ALL": "C"}
        )
    except OSError as error:
        raise BuildError(f"{program} does not run: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{program} does not run: {error.output.strip() or error}") from error
