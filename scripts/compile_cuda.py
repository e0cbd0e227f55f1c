"""Compiles every CUDA kernel of every extension with the loader's own flags. Needs nvcc but no GPU."""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seqtrain.ops import jit
from seqtrain.ops.compiler_flags import cuda_flags, cuda_target
from seqtrain.ops.extensions import all_extensions
from seqtrain.ops.toolchain import find_cuda_toolkit, find_cxx


def compile_source(extension: jit.Extension, source: Path, architecture: int, extra_flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            str(find_cuda_toolkit().nvcc.path),
            *cuda_flags(extension.defines, architecture).nvcc,
            *extra_flags,
            f"-ccbin={find_cxx().path}",
            f"-DTORCH_EXTENSION_NAME={extension.name}",
            f"-I{jit.INCLUDE_FOLDER}",
            *("-c", str(source), "-o", f"{scratch}/kernel.o"),
        ]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    status = "FAILED" if result.returncode else "ok"
    heading = f"{status:<7}{extension.name} {source.name} sm_{cuda_target(architecture)}"
    print(f"{heading}\n{result.stdout}", end="", flush=True)
    return result.returncode == 0


def unused_sources(extensions: list[jit.Extension]) -> list[Path]:
    used = {source.resolve() for extension in extensions for source in extension.sources}
    return sorted(set(Path(jit.__file__).resolve().parent.rglob("*.cu")) - used)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="compile only extensions whose name contains this")
    parser.add_argument("--arch", type=int, action="append", help="an architecture, repeatable (default: 80 and 90)")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compilers to run at once")
    parser.add_argument("-v", "--verbose", action="store_true", help="show registers and spills (-Xptxas -v)")
    arguments = parser.parse_args()

    extensions = all_extensions("cuda")
    if unused := unused_sources(extensions):
        sys.exit(f"These sources belong to no extension: {', '.join(map(str, unused))}")
    selected = [extension for extension in extensions if arguments.filter in extension.name]
    if not selected:
        sys.exit(f"No extension matches {arguments.filter!r}. There are: {', '.join(e.name for e in extensions)}")

    extra_flags = ["-Xptxas", "-v"] if arguments.verbose else []
    jobs = [
        (extension, source, architecture, extra_flags)
        for extension in selected
        for source in extension.sources
        for architecture in arguments.arch or (80, 90)
        if source.suffix == ".cu"
    ]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = list(pool.map(lambda job: compile_source(*job), jobs)).count(False)
    if failures:
        sys.exit(f"{failures} of {len(jobs)} compilations failed")


if __name__ == "__main__":
    try:
        main()
    except jit.BuildError as error:
        sys.exit(str(error))
