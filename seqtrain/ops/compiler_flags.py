"""The flags that the ops are compiled with. They are part of the cache key, so they hold no paths."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass

import torch

# torch's default standard depends on its version.
_STANDARD = "-std=c++20"
# Variants of one source share a process. With default visibility they would share the static variables of
# their inline functions too.
_HIDE_SYMBOLS = "-fvisibility=hidden"

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_X86_INSTRUCTIONS = {"AVX2": _AVX2, "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")}

# torch defines these for every CUDA source.
_RESTORE_HALF_OPERATORS = (
    "-U__CUDA_NO_HALF_OPERATORS__",
    "-U__CUDA_NO_HALF_CONVERSIONS__",
    "-U__CUDA_NO_HALF2_OPERATORS__",
    "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
)


@dataclass(frozen=True)
class Flags:
    cxx: tuple[str, ...]
    nvcc: tuple[str, ...] = ()
    linker: tuple[str, ...] = ()


def cpu_capability() -> str:
    """The instruction set that at::vec is compiled for. DEFAULT means NEON on aarch64, and scalar code elsewhere."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in _X86_INSTRUCTIONS else "DEFAULT"


def cpu_flags(defines: Sequence[str]) -> Flags:
    # Without these macros at::vec is scalar, and without OpenMP at::parallel_for is serial. Neither warns.
    capability = cpu_capability()
    macros = [*defines, f"CPU_CAPABILITY={capability}", f"CPU_CAPABILITY_{capability}"]
    if platform.machine() == "aarch64":
        macros.append("AT_BUILD_ARM_VEC256_WITH_SLEEF")  # vectorised exp, log and tanh
    instructions = _X86_INSTRUCTIONS.get(capability, ())
    return Flags(
        cxx=(_STANDARD, "-O3", "-fopenmp", _HIDE_SYMBOLS, *instructions, *(f"-D{macro}" for macro in macros)),
        linker=("-fopenmp",),
    )


def cuda_target(architecture: int) -> str:
    """nvcc's name for an architecture. Hopper's own instructions, such as wgmma, need the "a" variant."""
    return "90a" if architecture == 90 else str(architecture)


def cuda_flags(defines: Sequence[str], architecture: int) -> Flags:
    common = (_STANDARD, *(f"-D{macro}" for macro in (*defines, f"SEQTRAIN_CUDA_ARCH={architecture}")))
    target = cuda_target(architecture)
    return Flags(
        cxx=(*common, "-O2", _HIDE_SYMBOLS),
        nvcc=(
            *common,
            "-O3",
            "-lineinfo",
            "--expt-relaxed-constexpr",
            f"-Xcompiler={_HIDE_SYMBOLS}",
            *_RESTORE_HALF_OPERATORS,
            f"-gencode=arch=compute_{target},code=sm_{target}",
            # PTX lets a newer GPU run this build. Always embedding it keeps one build per architecture, whether
            # that was detected or named ahead of time.
            f"-gencode=arch=compute_{target},code=compute_{target}",
        ),
    )
