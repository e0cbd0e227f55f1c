import subprocess
import sys

import pytest


def imported_packages(*arguments):
    result = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout, {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("--help", "evaluate"), ("train --help", "asr_an4"), ("predict --cfg job", "checkpoint: ???")],
)
def test_help_does_not_wait_for_torch(arguments, expected):
    output, packages = imported_packages("-m", "seqtrain", *arguments.split())
    assert expected in output
    assert "torch" not in packages


def test_the_ops_import_none_of_the_training_stack():
    _, packages = imported_packages("-c", "import seqtrain.ops")
    assert "torch" in packages
    assert not packages & {"lightning", "hydra", "omegaconf", "torchaudio", "sentencepiece", "soundfile"}
