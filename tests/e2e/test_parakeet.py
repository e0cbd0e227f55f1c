import json

import pytest
import torch

import seqtrain
from seqtrain.data.corpus import read_corpus
from seqtrain.training.checkpoint import Checkpoint
from tests.models.tiny_parakeet import Oracle, demo_clips, save_tiny_parakeet


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_parakeet(tmp_path_factory.mktemp("parakeet"))


@pytest.fixture
def finetune(command, folder, manifest, tmp_path):
    settings = [f"checkpoint={folder}", f"run_dir={tmp_path / 'run'}", f"finetune.cache_dir={tmp_path / 'a cache'}"]
    data = [f"data.train={manifest}", f"data.val={manifest}", "data.workers=0", "trainer.max_steps=2"]
    return lambda *overrides: command("train", "experiment=asr", "finetune=parakeet", *settings, *data, *overrides)


def assert_exports_for_transformers(command, source, output, clips):
    command("export", f"checkpoint={source}", f"output={output}", "onnx=false")
    ours, back, oracle = seqtrain.load(source, device="cpu"), seqtrain.load(output, device="cpu"), Oracle(output)
    torch.testing.assert_close(back.model.state_dict(), ours.model.state_dict(), rtol=0, atol=0)
    transcripts = ours.transcribe(clips)
    assert any(transcripts)
    assert oracle.transcribe(clips) == transcripts == back.transcribe(clips)
    text = read_corpus("demo:train")[0].text
    labels = ours.tokenizer.encode(text)
    assert oracle.inputs(clips[:1], [text])["decoder_input_ids"].tolist() == [[ours.model.blank, *labels]]
    assert back.tokenizer.encode(text) == labels


def test_predict_and_evaluate_take_the_folder(command, folder, manifest, tmp_path, capsys):
    expected = Oracle(folder).transcribe([utterance.read(16000) for utterance in read_corpus(str(manifest))])
    command("predict", f"checkpoint={folder}", f"input={manifest}")
    assert [line.rpartition("\t")[2] for line in capsys.readouterr().out.splitlines()] == expected
    command("evaluate", f"checkpoint={folder}", f"data.test={manifest}", "data.workers=0", f"run_dir={tmp_path}")
    lines = (tmp_path / "test_transcripts.jsonl").read_text().splitlines()
    assert [json.loads(line)["pred_text"] for line in lines] == expected


@pytest.mark.parametrize("tdt", [True, False])
def test_export_round_trip(command, tmp_path, tdt):
    source = save_tiny_parakeet(tmp_path / "source", tdt=tdt, bias=not tdt)
    assert_exports_for_transformers(command, source, tmp_path / "exported", demo_clips())


@pytest.mark.slow
def test_the_recipe_learns_on_cached_outputs_and_exports(command, finetune, folder, manifest, tmp_path):
    epochs = ["trainer.max_steps=100", "data.repeat=100", "data.buckets=1", "data.cache_seconds=60"]
    finetune("finetune.vocabulary=keep", "finetune.freeze=[encoder]", "optim.lr=0.03", *epochs)
    utterances, run = read_corpus(str(manifest)), tmp_path / "run"
    assert len(list(tmp_path.glob("a cache/*/*"))) == len(utterances)
    assert json.loads((run / "metrics.json").read_text())["val/wer"] < 0.3
    before, after = Checkpoint.read(folder), Checkpoint.read(run)
    changed = {name.split(".")[0] for name, tensor in before.weights.items() if not tensor.equal(after.weights[name])}
    assert changed == {"predictor", "joint"}
    assert after.tokenizer == before.tokenizer
    assert_exports_for_transformers(command, run, tmp_path / "exported", [item.read(16000) for item in utterances])


@pytest.mark.parametrize("vocabulary", ["new", "extend"])
def test_another_vocabulary_and_merged_adapters_export(command, finetune, tmp_path, vocabulary):
    finetune(f"finetune.vocabulary={vocabulary}", "finetune.lora.layers=[encoder]", "finetune.cache_dir=null")
    assert_exports_for_transformers(command, tmp_path / "run", tmp_path / "exported", demo_clips())


@pytest.mark.parametrize(
    "setting", ["finetune.freeze=[]", "finetune.unfreeze_after=1", "finetune.lora.layers=[encoder]", "data.gain_db=6"]
)
def test_the_cache_is_refused_where_outputs_would_change(finetune, setting):
    with pytest.raises(SystemExit, match=r"finetune\.cache_dir=null"):
        finetune(setting)
