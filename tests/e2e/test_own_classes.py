"""Follows docs/extending.md: a user's package and configs, outside seqtrain."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import soundfile

import seqtrain
from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.data.parallel_module import ParallelData
from seqtrain.data.parallel_text import Pair
from seqtrain.models.sparse_transformer import SparseTransformer
from tests.e2e.tiny_runs import metrics, read, tiny_settings


class Shouting(ParallelData):
    def read(self, source):
        return [Pair(word, word.upper()) for word in source.split("-")]


class OwnLanguageModel(SparseTransformer):
    pass


@pytest.fixture
def documented_commands(pytestconfig, tmp_path, monkeypatch):
    page = (pytestconfig.rootpath / "docs/extending.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(r"\n`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    index = {}
    for name, utterance in zip(["first.wav", "second.wav"], read_corpus("demo:train"), strict=False):
        soundfile.write(name, utterance.read(16000), 16000)
        index[name] = utterance.text
    Path("index.json").write_text(json.dumps(index))
    monkeypatch.syspath_prepend(tmp_path)
    yield [shlex.split(line) for line in re.findall(r"^seqtrain (.*)", page, re.MULTILINE)]
    for name in ("my_speech", "my_speech.parts"):
        sys.modules.pop(name, None)


def test_the_documented_model_and_data_train_and_predict(command, documented_commands, capsys):
    train, predict = documented_commands
    small = "model=conformer_tiny", "trainer=cpu", "data.workers=0", "trainer.max_steps=2"
    command(*train, *small, "trainer.log_every_n_steps=1")
    assert shlex.split(capsys.readouterr().out.partition("Try next:")[2]) == ["seqtrain", *predict]
    assert "train/energy" in next(Path("runs/quiet/csv").rglob("metrics.csv")).read_text()
    command(*predict)
    heard = json.loads(Path("runs/quiet/val_transcripts.jsonl").read_text().splitlines()[0])["pred_text"]
    assert capsys.readouterr().out == f"first.wav\t{heard}\n"
    with pytest.raises(InputError, match="model_class"):
        seqtrain.load("runs/quiet")


def test_own_parallel_data_trains_and_evaluates(command, manifest, tmp_path):
    own = f"data_class={__name__}.Shouting"
    data = "data.train=red-green-blue", "data.val=red-blue", "trainer.max_steps=1"
    command("train", *tiny_settings("translation", manifest), own, *data, f"run_dir={tmp_path}")
    command("evaluate", f"checkpoint={tmp_path}", own, "data.test=red-blue", f"run_dir={tmp_path / 'scores'}")
    assert metrics(tmp_path / "scores")["test/bleu"] == metrics(tmp_path)["val/bleu"]
    assert "BLUE" in (tmp_path / "scores/test_translations.jsonl").read_text()


def test_an_own_model_resumes_and_exports(command, manifest, tmp_path):
    own, run = f"model_class={__name__}.OwnLanguageModel", tmp_path / "run"
    for steps in (1, 2):
        command("train", *tiny_settings("language", manifest), own, f"trainer.max_steps={steps}", f"run_dir={run}")
    assert read(run)["step"] == 2
    command("export", f"checkpoint={run}", own, f"output={tmp_path / 'export'}")
    assert type(seqtrain.load(tmp_path / "export", model_class=OwnLanguageModel).model) is OwnLanguageModel


@pytest.mark.parametrize(
    ("setting", "message"),
    [("model_class=nowhere.Model", "cannot import"), (f"data_class={__name__}.Shouting", "must be a subclass of")],
)
def test_a_wrong_class_is_named(train, tmp_path, setting, message):
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, setting)
