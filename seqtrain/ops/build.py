"""Builds every op ahead of time, and reports the tools that it found."""

import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from seqtrain.ops import jit
from seqtrain.ops.compiler_flags import cpu_capability, cuda_target
from seqtrain.ops.extensions import all_extensions
from seqtrain.ops.toolchain import BuildError, Compiler, find_cuda_toolkit, find_cxx


def build_all() -> None:
    """Builds the CPU ops, and the CUDA ops for every visible GPU or for SEQTRAIN_CUDA_ARCH.

    Raises the first `BuildError` after building all that can be built.
    """
    _report("torch", f"{torch.__version__}, Python {platform.python_version()}")
    _report("C++", _describe(find_cxx))
    _report("nvcc", _describe(lambda: find_cuda_toolkit().nvcc))
    _report("CPU", f"{platform.machine()} {cpu_capability()}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for gpu in gpus:
        major, minor = torch.cuda.get_device_capability(gpu)
        _report("GPU", f"{torch.cuda.get_device_name(gpu)} ({gpu}), compute capability {major}.{minor}")
    if os.environ.get("SEQTRAIN_CUDA_ARCH"):
        gpus = [torch.device("cuda")]
        _report("target", f"sm_{cuda_target(jit.cuda_architecture(gpus[0]))}, from SEQTRAIN_CUDA_ARCH")
    elif not gpus:
        _report("GPU", "none; set SEQTRAIN_CUDA_ARCH (80, 90, ...) to build the CUDA ops without one")
    _report("cache", str(jit.cache_folder()))

    # The compilers are child processes, so threads are enough to run them side by side.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        builds = [
            (extension, pool.submit(jit.load, extension, device))
            for device in (torch.device("cpu"), *gpus)
            for extension in all_extensions(device.type)
        ]
        try:
            errors = [build.exception() for _, build in builds]
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not go on to the next builds
    failed = {extension.name for extension, build in builds if build.exception()}
    for name in dict.fromkeys(extension.name for extension, _ in builds):
        _report("failed" if name in failed else "ready", name)
    if error := next(filter(None, errors), None):
        raise error


def _describe(find: Callable[[], Compiler]) -> str:
    try:
        compiler = find()
    except BuildError:
        return "not found"
    return f"{compiler.version} at {compiler.path}"


def _report(label: str, value: str) -> None:
    print(f"{label:<8}{value}", flush=True)
