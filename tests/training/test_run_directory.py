import pytest

from seqtrain.data.errors import InputError
from seqtrain.training import run_directory


def test_only_an_attempt_that_saved_nothing_can_be_repeated_and_only_as_it_was(tmp_path):
    (tmp_path / "notes.txt").touch()
    run_directory.check_unused(tmp_path, {"seed": 0})
    run_directory.write_config(tmp_path, {"seed": 0})
    run_directory.check_unused(tmp_path, {"seed": 0})
    with pytest.raises(InputError, match="already holds a run"):
        run_directory.check_unused(tmp_path, {"seed": 1})
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(InputError, match="already holds a run"):
        run_directory.check_unused(tmp_path, {"seed": 0})
