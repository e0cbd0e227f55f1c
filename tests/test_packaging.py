"""What a user installs holds all that the checkout does."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def build(kind, project, destination):
    script = f"import sys; from setuptools import build_meta; build_meta.build_{kind}(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, destination], cwd=project, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (archive,) = destination.iterdir()
    return archive


def package_files(project):
    return {
        Path(folder, name).relative_to(project)
        for folder, _, names in os.walk(project / "seqtrain", followlinks=True)
        for name in names
        if not name.endswith(".pyc") and not name.startswith(".")
    }


@pytest.fixture(scope="module", params=["checkout", "sdist"])
def installed(request, tmp_path_factory):
    """An unpacked wheel, built from a copy of the checkout or from its source distribution."""
    scratch = tmp_path_factory.mktemp("packaging")
    project = scratch / "project"
    for name in ("conf", "seqtrain"):
        shutil.copytree(ROOT / name, project / name, symlinks=True)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if request.param == "sdist":
        with tarfile.open(build("sdist", project, scratch / "sdist")) as sdist:
            sdist.extractall(scratch / "unpacked", filter="data")
        (project,) = (scratch / "unpacked").iterdir()
    with zipfile.ZipFile(build("wheel", project, scratch / "wheel")) as wheel:
        wheel.extractall(scratch / "site")
    return scratch / "site"


def test_the_wheel_holds_every_module_config_source_and_corpus_file(installed):
    assert (installed / "seqtrain" / "conf" / "train.yaml").is_file()
    assert package_files(installed) == package_files(ROOT)


def test_the_wheel_installs_one_package_and_its_command(installed):
    (metadata,) = installed.glob("*.dist-info")
    assert {path.name for path in installed.iterdir()} == {"seqtrain", metadata.name}
    assert "seqtrain = seqtrain.cli:main" in (metadata / "entry_points.txt").read_text()


def test_importing_the_ops_needs_no_compiler_and_no_training_library(tmp_path):
    script = "import sys, seqtrain.ops, seqtrain.ops.build; print(*sys.modules)"
    environment = {**os.environ, "CXX": "missing", "SEQTRAIN_CACHE_DIR": str(tmp_path)}
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True).split()
    assert not {"torch.utils.cpp_extension", "lightning", "hydra", "torchaudio"} & set(modules)
    assert not list(tmp_path.iterdir())
