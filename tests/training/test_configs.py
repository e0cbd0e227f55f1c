from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import seqtrain
from seqtrain.training.loading import build_model
from seqtrain.training.tasks import new_task
from seqtrain.training.trainer import build_trainer

CONF = Path(seqtrain.__file__).parent / "conf"


def settings(*overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return OmegaConf.to_container(compose("train", ["run_dir=unused", *overrides]), resolve=True)


@pytest.mark.parametrize("experiment", sorted(path.stem for path in (CONF / "experiment").glob("asr*.yaml")))
def test_every_speech_experiment_builds(experiment):
    config = settings(f"experiment={experiment}", "data.train=demo:val", "data.val=demo:val", "data.test=null")
    task = new_task(config)
    assert task.model.blank == len(task.tokenizer)
    assert build_trainer(config["trainer"], config["logger"]).max_steps > 0


@pytest.mark.parametrize(("size", "millions"), [("tiny", 0.3), ("small", 7.8), ("medium", 27.0), ("large", 116.6)])
def test_model_sizes_are_as_documented(size, millions):
    with torch.device("meta"):
        model = build_model(settings("experiment=asr", f"model=conformer_{size}")["model"], vocab_size=500)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize("experiment", sorted(path.stem for path in (CONF / "experiment").glob("translate*.yaml")))
def test_every_translation_experiment_builds(experiment):
    config = settings(f"experiment={experiment}", "data.train=demo:val", "data.val=demo:val", "data.test=null")
    task = new_task(config)
    assert task.model.end == len(task.tokenizer)
    assert build_trainer(config["trainer"], config["logger"]).max_steps > 0


@pytest.mark.parametrize(("size", "millions"), [("tiny", 0.7), ("small", 9.9), ("base", 51.3), ("big", 197.0)])
def test_translator_sizes_are_as_documented(size, millions):
    overrides = ["experiment=translate_multi30k", f"model=translator_{size}"]
    with torch.device("meta"):
        model = build_model(settings(*overrides)["model"], vocab_size=8000)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize("experiment", sorted(path.stem for path in (CONF / "experiment").glob("lm*.yaml")))
def test_every_language_experiment_builds(experiment, tmp_path):
    config = settings(f"experiment={experiment}", "data.train=demo:python", f"data.cache_dir={tmp_path}")
    task = new_task(config)
    assert task.model.boundary == task.tokenizer.boundary
    assert build_trainer(config["trainer"], config["logger"]).max_steps > 0


@pytest.mark.parametrize(("size", "millions"), [("tiny", 2.4), ("small", 18.1), ("medium", 55.8), ("large", 168.3)])
def test_language_model_sizes_are_as_documented(size, millions):
    with torch.device("meta"):
        model = build_model(settings("experiment=lm", f"model=lm_{size}")["model"], vocab_size=256)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions
