"""The loader, driven with extensions small enough to build in a moment."""

import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from seqtrain.ops import compiler_flags, jit, toolchain
from tests.ops.fake_tools import forget_lookups, write_program

CPU = torch.device("cpu")
GPU = torch.device("cuda")

# torch/library.h takes seconds to compile, so most tests use a library that reports through a file that it has loaded.
BEACON = """
#include <stdio.h>
#include <stdlib.h>
#include "nested/value.h"
__attribute__((constructor)) static void announce() {
  FILE* log = fopen(getenv("BEACON_LOG"), "a");
  fprintf(log, "%d\\n", VALUE + OFFSET);
  fclose(log);
}
"""

LOAD_BEACON = """
import sys, pathlib, torch
from seqtrain.ops import jit
print("ready", flush=True)
sys.stdin.read()
jit.load(jit.Extension(sys.argv[1], (pathlib.Path(sys.argv[2]),), ("OFFSET=0",)), torch.device("cpu"))
print("torch.utils.cpp_extension" in sys.modules)
"""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQTRAIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("BEACON_LOG", str(tmp_path / "loaded"))
    monkeypatch.setenv("PYTHONPATH", str(Path(jit.__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.delenv("SEQTRAIN_CUDA_ARCH", raising=False)
    forget_lookups()
    yield
    forget_lookups()


@pytest.fixture
def beacon(tmp_path):
    folder = tmp_path / "c src"
    (folder / "nested").mkdir(parents=True)
    (folder / "nested" / "value.h").write_text("#define VALUE 1\n")
    (folder / "beacon.cpp").write_text(BEACON)
    return jit.Extension(f"beacon_{uuid.uuid4().hex[:8]}", (folder / "beacon.cpp",), ("OFFSET=0",))


@pytest.fixture
def cuda_toolkit():
    try:
        return toolchain.find_cuda_toolkit()
    except jit.BuildError:
        pytest.skip("needs nvcc and a CUDA build of torch")


def loaded_values():
    return [int(line) for line in Path(os.environ["BEACON_LOG"]).read_text().split()]


def cached_libraries():
    return sorted(jit.cache_folder().glob("*.so"))


def write_header(beacon, text):
    (beacon.sources[0].parent / "nested" / "value.h").write_text(f"{text}\n")


def wrap_compiler(folder, *, before_compiling="", version=None):
    """A compiler that runs a shell snippet first, or that claims another version."""
    real = toolchain.find_cxx()
    return write_program(
        folder / "g++",
        f'case " $* " in *" -c "*) {before_compiling};; " --version ") echo "{version or real.version}"; exit;; esac\n'
        f'exec {real.path} "$@"',
    )


def start_loader(beacon, *, cwd=None, **environment):
    """A process that loads the extension once its input is closed."""
    process = subprocess.Popen(
        [sys.executable, "-c", LOAD_BEACON, beacon.name, beacon.sources[0]],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
    )
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process


def release(process):
    process.stdin.close()
    process.stdin = None


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output, errors


def wait_for(path):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.02)


def test_builds_once_and_says_so_in_one_line(beacon):
    _, errors = finish(start_loader(beacon))
    (line,) = errors.splitlines()
    assert f"building {beacon.name}" in line

    imported_torch_builder, errors = finish(start_loader(beacon))
    assert (imported_torch_builder, errors) == ("False\n", "")
    assert loaded_values() == [1, 1]


@pytest.mark.slow
def test_variants_register_their_ops_side_by_side(tmp_path):
    source = tmp_path / "counter.cpp"
    source.write_text("""
        #include <torch/library.h>
        inline int64_t count() { static int64_t total = 0; return total += STEP; }
        TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) { m.def("count", &count); }
    """)
    variants = [jit.Extension("counter", (source,), (f"STEP={step}",)) for step in (1, 100)]
    with ThreadPoolExecutor() as pool:
        ones, hundreds = pool.map(lambda variant: jit.load(variant, CPU), variants)
    assert [ones.count(), hundreds.count(), ones.count()] == [1, 100, 2]


@pytest.mark.slow
def test_cpu_ops_are_vectorised_and_threaded(tmp_path):
    source = tmp_path / "features.cpp"
    source.write_text("""
        #include <ATen/Parallel.h>
        #include <ATen/cpu/vec/vec.h>
        #include <torch/library.h>
        std::vector<int64_t> thread_of_each_chunk() {
          std::vector<int64_t> threads(2);
          at::parallel_for(0, 2, 1, [&](int64_t begin, int64_t) { threads[begin] = at::get_thread_num(); });
          return threads;
        }
        std::vector<double> exp_lanes(double x) {
          std::vector<float> lanes(at::vec::Vectorized<float>::size());
          at::vec::Vectorized<float>(x).exp().store(lanes.data());
          return {lanes.begin(), lanes.end()};
        }
        #if defined(__AVX2__) || defined(__aarch64__)
        static_assert(at::vec::is_vec_specialized_for_v<float>);
        #endif
        TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) {
          m.def("thread_of_each_chunk", &thread_of_each_chunk);
          m.def("exp_lanes", &exp_lanes);
        }
    """)
    ops = jit.load(jit.Extension("features", (source,)), CPU)
    lanes = ops.exp_lanes(1.0)
    assert lanes == pytest.approx([torch.e] * len(lanes))
    assert len(lanes) == {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), len(lanes))
    assert ops.thread_of_each_chunk() == ([0, 1] if torch.get_num_threads() > 1 else [0, 0])


def test_defines_reach_the_compiler_unchanged(beacon):
    jit.load(replace(beacon, defines=('OFFSET=(sizeof("$x y") * 2)',)), CPU)
    assert loaded_values() == [11]


@pytest.mark.parametrize("change", ["source", "header", "shared header", "define", "torch", "compiler", "cpu"])
def test_a_changed_input_is_built_again(change, beacon, tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "INCLUDE_FOLDER", tmp_path / "include")
    jit.INCLUDE_FOLDER.mkdir()
    jit.load(beacon, CPU)
    match change:
        case "source":
            beacon.sources[0].write_text(f"{BEACON}\n")
        case "header":
            write_header(beacon, "#define VALUE 2")
        case "shared header":
            (jit.INCLUDE_FOLDER / "new.cuh").touch()
        case "define":
            beacon = replace(beacon, defines=("OFFSET=1",))
        case "torch":
            monkeypatch.setattr(torch.version, "git_version", "another")
        case "compiler":
            monkeypatch.setenv("CXX", str(wrap_compiler(tmp_path, version="g++ 99")))
        case "cpu":
            if compiler_flags.cpu_capability() == "DEFAULT":
                pytest.skip("this CPU has one instruction set")
            monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    forget_lookups()
    jit.load(beacon, CPU)
    assert len(cached_libraries()) == 2
    assert loaded_values() == [1, 2 if change in ("header", "define") else 1]


def test_a_source_of_the_include_folder_is_compiled_once_for_all_builds(beacon, tmp_path, monkeypatch):
    include, compiled = tmp_path / "include", tmp_path / "compiled"
    include.mkdir()
    common = include / "common.cpp"
    monkeypatch.setattr(jit, "INCLUDE_FOLDER", include)
    monkeypatch.setenv("SEQTRAIN_CACHE_DIR", str(tmp_path / "a $cache"))
    monkeypatch.setenv("CXX", str(wrap_compiler(tmp_path / "bin", before_compiling=f'echo "$*" >> {compiled}')))
    write_header(beacon, "int common();\n#define VALUE common()")
    for value, offset, compilations in [(10, 1, 1), (10, 2, 1), (20, 3, 2), (20, 4, 2)]:
        common.write_text(f"int common() {{ return {value}; }}\n")
        jit.load(replace(beacon, sources=(common, *beacon.sources), defines=(f"OFFSET={offset}",)), CPU)
        assert compiled.read_text().count("common.cpp") == compilations
    assert loaded_values() == [11, 12, 23, 24]


def test_moved_sources_are_not_built_again(beacon, tmp_path):
    moved = shutil.copytree(beacon.sources[0].parent, tmp_path / "elsewhere")
    assert jit.load(beacon, CPU) is jit.load(replace(beacon, sources=(moved / "beacon.cpp",)), CPU)
    assert loaded_values() == [1]


def test_a_source_edited_during_the_build_does_not_enter_the_cache(beacon, tmp_path, monkeypatch):
    edit = f"echo >> '{beacon.sources[0]}'"
    monkeypatch.setenv("CXX", str(wrap_compiler(tmp_path, before_compiling=edit)))
    forget_lookups()
    jit.load(beacon, CPU)
    assert (loaded_values(), cached_libraries()) == ([1], [])


def test_eight_threads_build_once(beacon, capfd):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: jit.load(beacon, CPU), range(8)))
    assert capfd.readouterr().err.count("building") == 1
    assert loaded_values() == [1]


@pytest.mark.slow
def test_eight_processes_build_once(beacon, tmp_path):
    compiler = wrap_compiler(tmp_path, before_compiling=f"echo compiling >> {tmp_path}/compilations")
    processes = [start_loader(beacon, CXX=compiler) for _ in range(8)]
    for process in processes:
        release(process)
    assert sum(finish(process)[1].count("building") for process in processes) == 1
    assert (tmp_path / "compilations").read_text() == "compiling\n"
    assert loaded_values() == [1] * 8


@pytest.mark.slow
def test_a_killed_build_and_its_orphans_do_not_harm_the_next(beacon, tmp_path):
    # This compiler outlives its builder, and writes rubbish to its output once the next build is over.
    started, resume, done = (tmp_path / name for name in ("started", "resume", "done"))
    stall = (
        f"touch {started}; for _ in $(seq 3000); do [ -e {resume} ] || sleep 0.1; done; "
        f"echo rubbish > beacon.o; touch {done}; exit"
    )
    victim = start_loader(beacon, CXX=wrap_compiler(tmp_path, before_compiling=stall))
    try:
        release(victim)
        wait_for(started)
        victim.send_signal(signal.SIGKILL)
        victim.communicate()
        assert "building" in finish(start_loader(beacon))[1]
    finally:
        resume.touch()
    wait_for(done)
    assert finish(start_loader(beacon))[1] == ""
    assert loaded_values() == [1, 1]
    assert sorted(path.suffix for path in jit.cache_folder().iterdir()) == [".lock", ".so"]


def test_a_failed_build_shows_the_compiler_output_and_can_be_retried(beacon, tmp_path, monkeypatch):
    fault = tmp_path / "fault"
    fault.write_text("out of memory")
    monkeypatch.setenv("CXX", str(wrap_compiler(tmp_path, before_compiling=f"cat {fault} 2>/dev/null && exit 1")))
    forget_lookups()
    with pytest.raises(jit.BuildError, match=f"(?s){beacon.name}.*out of memory"):
        jit.load(beacon, CPU)
    assert cached_libraries() == []

    fault.unlink()
    jit.load(beacon, CPU)
    assert (loaded_values(), len(cached_libraries())) == ([1], 1)


def test_a_damaged_library_is_named(beacon, tmp_path, monkeypatch):
    jit.load(beacon, CPU)
    (library,) = cached_libraries()
    library.unlink()
    library.write_text("rubbish")
    forget_lookups()
    monkeypatch.setattr(jit, "_namespaces", {})
    with pytest.raises(jit.BuildError, match=f"{library.name}.*Delete it"):
        jit.load(beacon, CPU)


def test_an_unactivated_environment_finds_ninja_and_keeps_its_path(beacon, tmp_path, monkeypatch):
    path = f"{write_program(tmp_path / 'bin' / 'ninja', 'exit 127').parent}:{toolchain.find_cxx().path.parent}:/usr/bin"
    monkeypatch.setenv("PATH", path)
    jit.load(beacon, CPU)
    assert (loaded_values(), os.environ["PATH"]) == ([1], path)


@pytest.mark.slow
def test_a_read_only_install_is_left_untouched(beacon, tmp_path):
    site = tmp_path / "site"
    shutil.copytree(Path(jit.__file__).parents[1], site / "seqtrain", ignore=shutil.ignore_patterns("__pycache__"))
    source = shutil.copytree(beacon.sources[0].parent, site / "seqtrain" / "ops" / "beacon") / "beacon.cpp"
    subprocess.run(["chmod", "-R", "a-w", site], check=True)
    # Permissions do not stop root, so look for writes too.
    before = {path: path.stat().st_mtime_ns for path in site.rglob("*")}
    finish(start_loader(replace(beacon, sources=(source,)), cwd=site, PYTHONDONTWRITEBYTECODE=1))
    assert {path: path.stat().st_mtime_ns for path in site.rglob("*")} == before
    assert loaded_values() == [1]


def test_an_unwritable_cache_names_the_setting(beacon, monkeypatch):
    monkeypatch.setenv("SEQTRAIN_CACHE_DIR", str(beacon.sources[0] / "inside a file"))
    with pytest.raises(jit.BuildError, match="Set SEQTRAIN_CACHE_DIR"):
        jit.load(beacon, CPU)


def test_the_cache_follows_xdg_by_default(tmp_path, monkeypatch):
    monkeypatch.delenv("SEQTRAIN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert jit.cache_folder() == tmp_path / "seqtrain" / "ops"


def test_no_compiler_says_what_to_install(beacon, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(jit.BuildError, match=r"apt install g\+\+"):
        jit.load(beacon, CPU)


def test_a_host_without_a_compiler_uses_what_was_built(beacon, tmp_path):
    jit.load(beacon, CPU)
    finish(start_loader(beacon, CXX=tmp_path / "missing"))
    assert loaded_values() == [1, 1]


def test_bad_extensions_are_refused(tmp_path):
    with pytest.raises(ValueError, match="identifier"):
        jit.Extension("not-a-name", (tmp_path / "op.cpp",))
    with pytest.raises(ValueError, match="no sources"):
        jit.Extension("empty", ())
    with pytest.raises(jit.BuildError, match=r"op\.cpp.*does not exist"):
        jit.load(jit.Extension("absent", (tmp_path / "op.cpp",)), CPU)


def pretend_gpu(monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")


def test_the_architecture_is_detected_unless_overridden(monkeypatch):
    pretend_gpu(monkeypatch, (8, 6))
    assert jit.cuda_architecture(GPU) == 86
    monkeypatch.setenv("SEQTRAIN_CUDA_ARCH", "80")
    assert jit.cuda_architecture(GPU) == 80


def test_an_old_gpu_is_refused(monkeypatch):
    pretend_gpu(monkeypatch, (7, 5))
    with pytest.raises(jit.BuildError, match=r"8\.0.*Some GPU has 7\.5"):
        jit.cuda_architecture(GPU)


@pytest.mark.parametrize("setting", ["", "75", "9.0", "sm_90"])
def test_a_missing_or_bad_architecture_names_the_setting(setting, monkeypatch):
    monkeypatch.setenv("SEQTRAIN_CUDA_ARCH", setting)
    with pytest.raises(jit.BuildError, match="SEQTRAIN_CUDA_ARCH"):
        jit.cuda_architecture(CPU)


@pytest.fixture
def cuda_probe(tmp_path, cuda_toolkit):
    (tmp_path / "probe.cpp").write_text("""
        #include <c10/cuda/CUDAGuard.h>
        #include <c10/cuda/CUDAStream.h>
        #include <torch/library.h>
        void launch_square(void* values, cudaStream_t stream);
        TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) {
          m.def("architecture", []() -> int64_t { return SEQTRAIN_CUDA_ARCH; });
          m.def("square", [](int64_t address) {
            launch_square(reinterpret_cast<void*>(address), c10::cuda::getCurrentCUDAStream());
          });
        }
    """)
    (tmp_path / "probe.cu").write_text("""
        #include <cuda.h>
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #include <cub/warp/warp_reduce.cuh>
        #ifdef NDEBUG
        #error "device assertions are off"
        #endif
        __global__ void square(__nv_bfloat16* values) {
        #if SEQTRAIN_CUDA_ARCH == 90
          asm volatile("wgmma.fence.sync.aligned;");
        #endif
          const __half one = 1.0f;
          values[threadIdx.x] *= float(values[threadIdx.x]) * float(one * one);
        }
        void launch_square(void* values, cudaStream_t stream) {
          square<<<1, 128, 0, stream>>>(static_cast<__nv_bfloat16*>(values));
        }
    """)
    return jit.Extension(f"probe_{uuid.uuid4().hex[:8]}", (tmp_path / "probe.cpp", tmp_path / "probe.cu"))


@pytest.mark.slow
def test_each_architecture_has_its_own_build(cuda_probe, monkeypatch):
    for architecture in (80, 90):
        monkeypatch.setenv("SEQTRAIN_CUDA_ARCH", str(architecture))
        forget_lookups()
        assert jit.load(cuda_probe, GPU).architecture() == architecture

    # What was built ahead of time serves the GPU that it was built for.
    monkeypatch.delenv("SEQTRAIN_CUDA_ARCH")
    pretend_gpu(monkeypatch, (8, 0))
    forget_lookups()
    assert jit.load(cuda_probe, GPU).architecture() == 80
    assert len(cached_libraries()) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("override", ["", "80"])
def test_a_kernel_runs(override, cuda_probe, monkeypatch):
    monkeypatch.setenv("SEQTRAIN_CUDA_ARCH", override)
    values = torch.full((128,), 3, dtype=torch.bfloat16, device=GPU)
    jit.load(cuda_probe, values.device).square(values.data_ptr())
    assert values.tolist() == [9] * 128


def test_build_all_builds_what_it_can_and_reports(beacon, tmp_path, monkeypatch, capsys):
    from seqtrain.ops import build

    broken = jit.Extension("broken", (tmp_path / "absent.cpp",))
    monkeypatch.setattr(build, "all_extensions", lambda device_type: [broken, beacon] if device_type == "cpu" else [])
    with pytest.raises(jit.BuildError, match="broken"):
        build.build_all()
    report = capsys.readouterr().out
    for expected in (toolchain.find_cxx().version, str(jit.cache_folder()), f"ready   {beacon.name}", "failed  broken"):
        assert expected in report
    assert loaded_values() == [1]
