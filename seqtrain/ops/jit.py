"""Builds C++ and CUDA extensions on first use, and loads them from a cache after that.

A library enters the cache by an atomic rename, under a name that holds the digest of all that went into it. So a
library that exists is complete and current, and loading it takes no lock. Builders take turns under a lock that the
kernel releases when its holder dies, and each compiles in a new folder, out of reach of a dead builder's compilers.
"""

import contextlib
import functools
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from seqtrain.ops.compiler_flags import Flags, cpu_capability, cpu_flags, cuda_flags, cuda_target
from seqtrain.ops.toolchain import BuildError, CudaToolkit, find_cuda_toolkit, find_cxx, find_ninja

__all__ = ["INCLUDE_FOLDER", "BuildError", "Extension", "cache_folder", "cuda_architecture", "load"]

INCLUDE_FOLDER = Path(__file__).parent / "include"

_HEADER_SUFFIXES = {".h", ".hpp", ".cuh", ".inc", ".inl"}
_OLDEST_ARCHITECTURE = 80

_namespaces: dict[str, Any] = {}
_namespace_locks: dict[str, threading.Lock] = {}


@dataclass(frozen=True)
class Extension:
    """One shared library, which registers its ops with `TORCH_LIBRARY(TORCH_EXTENSION_NAME, ...)`."""

    name: str
    sources: tuple[Path, ...]  # .cpp and .cu
    defines: tuple[str, ...] = ()  # "NAME=VALUE", passed to both compilers. Sources in INCLUDE_FOLDER must ignore them.

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z]\w*", self.name, re.ASCII):
            raise ValueError(f"an extension's name must be a C++ identifier, got {self.name!r}")
        if not self.sources:
            raise ValueError(f"extension {self.name} has no sources")

    def __hash__(self) -> int:
        return hash(self.name)  # hashing the paths too would slow every op call

    @property
    def is_cuda(self) -> bool:
        return any(source.suffix == ".cu" for source in self.sources)


@functools.cache
def load(extension: Extension, device: torch.device) -> Any:
    """The `torch.ops` namespace of `extension` as built for `device`. Builds it if the cache lacks it."""
    if extension.is_cuda:
        architecture = cuda_architecture(device)
        flags, target = cuda_flags(extension.defines, architecture), f"sm_{cuda_target(architecture)}"
    else:
        flags, target = cpu_flags(extension.defines), f"{platform.machine()} {cpu_capability()}"
    name = _library_name(extension, flags)
    # Registering a namespace twice aborts the process, and several threads or GPUs may ask for the same one.
    with _namespace_locks.setdefault(name, threading.Lock()):
        if name not in _namespaces:
            _load_or_build(extension, flags, cache_folder() / f"{name}.so", target)
            _namespaces[name] = getattr(torch.ops, name)
    return _namespaces[name]


def cuda_architecture(device: torch.device) -> int:
    """The architecture that `load` builds for, such as 80 or 90: SEQTRAIN_CUDA_ARCH, or else the device's own."""
    if override := os.environ.get("SEQTRAIN_CUDA_ARCH"):
        if not override.isdecimal() or int(override) < _OLDEST_ARCHITECTURE:
            raise BuildError(
                f"SEQTRAIN_CUDA_ARCH must be a compute capability of 8.0 or later, written like 80 or 90, "
                f"got {override!r}"
            )
        return int(override)
    if device.type != "cuda" or not torch.cuda.is_available():
        raise BuildError(f"device {device} is not an available GPU. To build without one, set SEQTRAIN_CUDA_ARCH.")
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < _OLDEST_ARCHITECTURE:
        raise BuildError(
            f"seqtrain's GPU ops need compute capability 8.0 (Ampere) or later, "
            f"but {torch.cuda.get_device_name(device)} has {major}.{minor}"
        )
    return 10 * major + minor


def cache_folder() -> Path:
    """Where built libraries are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "seqtrain")
    return Path(os.environ.get("SEQTRAIN_CACHE_DIR") or default).expanduser().absolute() / "ops"


def _library_name(extension: Extension, flags: Flags) -> str:
    """The cache key, which is also the library's file name and its namespace in `torch.ops`."""
    platform_parts = (torch.__version__, torch.version.git_version, torch.version.cuda, platform.machine())
    stem = f"{extension.name}_{_digest([*platform_parts, flags, *_source_contents(extension)])}"
    try:
        compilers = [find_cxx(), *([find_cuda_toolkit().nvcc] if extension.is_cuda else [])]
    except BuildError:
        # A host without compilers can still use what another has built.
        if prebuilt := min(cache_folder().glob(f"{stem}_*.so"), default=None):
            return prebuilt.stem
        raise
    return f"{stem}_{_digest(compiler.version for compiler in compilers)}"


def _source_contents(extension: Extension) -> Iterator[str | bytes]:
    """Names and contents of the sources and the headers in their reach, wherever the package is installed."""
    for source in extension.sources:
        if not source.is_file():
            raise BuildError(f"{source}, a source of {extension.name}, does not exist")
        yield from (source.name, source.read_bytes())
    for folder in dict.fromkeys([*(source.parent for source in extension.sources), INCLUDE_FOLDER]):
        for path in sorted(folder.rglob("*")):
            if path.suffix in _HEADER_SUFFIXES and path.is_file():
                yield from (str(path.relative_to(folder)), path.read_bytes())


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:12]


def _load_or_build(extension: Extension, flags: Flags, library: Path, target: str) -> None:
    if not os.access(library, os.R_OK):  # unlike Path.exists, does not raise in a folder that we may not enter
        with _build_lock(library):
            if not library.exists():
                # One write, so that the lines of builds in several threads do not run together.
                line = f"seqtrain: building {extension.name} for {target} (first use only)\n"
                print(line, end="", file=sys.stderr, flush=True)
                _build_and_load(extension, flags, library)
                return
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise BuildError(f"cannot load {library}: {error.__cause__ or error}. Delete it to build it again.") from error


@contextlib.contextmanager
def _build_lock(library: Path) -> Iterator[None]:
    from filelock import FileLock  # imports asyncio, which a warm start can do without

    with contextlib.ExitStack() as stack:
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(library.with_suffix(".lock")))
        except OSError as error:
            raise BuildError(
                f"cannot write to the cache {library.parent}: {error.strerror}. "
                "Set SEQTRAIN_CACHE_DIR to a writable folder."
            ) from error
        yield


def _build_and_load(extension: Extension, flags: Flags, library: Path) -> None:
    prefix = f"{library.stem}.build-"
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    shared = {
        source: _shared_object(source, extension, flags)
        for source in extension.sources
        if source.parent == INCLUDE_FOLDER and source.suffix == ".cpp"
    }
    ready = {source: path for source, path in shared.items() if path.exists()}
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent, ignore_cleanup_errors=True) as scratch:
        _compile_and_load(extension, flags, library.stem, Path(scratch), ready)
        if _library_name(extension, flags) != library.stem:
            return  # a source was edited meanwhile, so this library may not be the one that its name promises
        for source in shared.keys() - ready.keys():
            _publish(Path(scratch, f"{source.stem}.o"), shared[source])
        _publish(Path(scratch, library.name), library)


def _shared_object(source: Path, extension: Extension, flags: Flags) -> Path:
    """Where the cache keeps a source of INCLUDE_FOLDER, compiled once for all builds that differ only in defines."""
    own = {f"-D{define}" for define in extension.defines}
    common = Flags(tuple(flag for flag in flags.cxx if flag not in own))
    return cache_folder() / f"{_library_name(Extension(source.stem, (source,)), common)}.o"


def _publish(built: Path, cached: Path) -> None:
    with built.open("rb") as file:
        os.fsync(file.fileno())
    built.replace(cached)


def _compile_and_load(extension: Extension, flags: Flags, name: str, scratch: Path, objects: dict[Path, Path]) -> None:
    """Links the `objects` in place of their sources."""
    toolkit = find_cuda_toolkit() if extension.is_cuda else None
    include_folders = [INCLUDE_FOLDER]
    if toolkit:
        include_folders.append(toolkit.include_folder)
        # torch links with -lcudart, but NVIDIA's wheels hold only the versioned file.
        if runtime := min(toolkit.home.glob("lib/libcudart.so.*"), default=None):
            (scratch / "libcudart.so").symlink_to(runtime)
    with _TORCH_BUILDER.using(toolkit) as cpp_extension:
        # torch renames an extension that this process has tried to build before, as after an interrupt.
        cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(name, None)
        try:
            cpp_extension.load(
                name,
                [str(source) for source in extension.sources if source not in objects],
                extra_cflags=_quoted(flags.cxx),
                extra_cuda_cflags=_quoted([*flags.nvcc, f"-ccbin={find_cxx().path}"]),
                extra_ldflags=_quoted([*map(str, objects.values()), *flags.linker, "-L."]),
                # As a -I folder, the system's own would break the standard library's #include_next.
                extra_include_paths=[str(folder) for folder in include_folders if folder != Path("/usr/include")],
                build_directory=str(scratch),
                is_python_module=False,
            )
        except (RuntimeError, OSError) as error:
            detail = f"{error}: {error.__cause__}" if isinstance(error.__cause__, OSError) else error
            raise BuildError(f"building {extension.name} failed.\n{detail}") from None


def _quoted(flags: Iterable[str]) -> list[str]:
    """torch pastes flags into a ninja file, whose commands a shell reads."""
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


class _TorchBuilder:
    """Points `torch.utils.cpp_extension` at our tools for as long as any thread is building.

    It looks for ninja on PATH and for nvcc in a global of its own, and takes neither as an argument.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._builds = 0
        self._restore = contextlib.ExitStack()

    @contextlib.contextmanager
    def using(self, toolkit: CudaToolkit | None) -> Iterator[ModuleType]:
        with self._lock:
            cpp_extension = self._import_quietly()
            if not self._builds:
                path = os.environ.get("PATH", os.defpath)
                os.environ["PATH"] = f"{find_ninja().parent}{os.pathsep}{path}"
                self._restore.callback(os.environ.update, PATH=path)
            if toolkit:
                self._restore.callback(vars(cpp_extension).update, CUDA_HOME=cpp_extension.CUDA_HOME)
                vars(cpp_extension).update(CUDA_HOME=str(toolkit.home))
            self._builds += 1
        try:
            yield cpp_extension
        finally:
            with self._lock:
                self._builds -= 1
                if not self._builds:
                    self._restore.close()

    @staticmethod
    def _import_quietly() -> ModuleType:
        """On a host with nvcc and no GPU, the import warns of that even when a CPU op is being built."""
        logger = logging.getLogger("torch.utils.cpp_extension")
        was_disabled, logger.disabled = logger.disabled, True
        try:
            from torch.utils import cpp_extension
        finally:
            logger.disabled = was_disabled
        return cpp_extension


_TORCH_BUILDER = _TorchBuilder()
