"""Stand-ins for compilers, and making the loader look for them again."""

from seqtrain.ops import jit, toolchain


def forget_lookups():
    for function in (jit.load, toolchain.find_cxx, toolchain.find_cuda_toolkit):
        function.cache_clear()


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path
