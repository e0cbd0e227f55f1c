import csv
import json

import pytest
import torch
from torch.testing import assert_close

import seqtrain
from seqtrain.data.parallel_text import read_pairs
from seqtrain.training.checkpoint import Checkpoint
from tests.models.tiny_parakeet import save_tiny_parakeet

LINE = "Sing, O goddess: the anger of Achilles.\n"


def metrics(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


def changed(source, result):
    before, after = Checkpoint.read(source).weights, Checkpoint.read(result).weights
    return {name for name in after if name not in before or not torch.equal(before[name], after[name])}


@pytest.fixture
def tune(command, manifest, trained_run, tmp_path):
    """Fine-tune the recogniser into `tmp_path / "run"`."""
    data = [f"data.train={manifest}", f"data.val={manifest}", "data.test=null", "logger=[]", "trainer.max_steps=3"]
    return lambda *overrides: command(
        "train", f"checkpoint={trained_run}", f"run_dir={tmp_path}/run", *data, *overrides
    )


@pytest.fixture(scope="module")
def language(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "verse.txt").write_text(LINE * 100)
    data = [f"data.train={folder}/verse.txt", f"data.cache_dir={folder}/tokens", "data.batch_tokens=128"]
    return lambda run_dir, *overrides: command("train", "experiment=lm_demo", f"run_dir={run_dir}", *data, *overrides)


@pytest.fixture(scope="module")
def dense(language, tmp_path_factory):
    small = ["model.context=32", "model.dim=64", "model.ngrams.buckets=256", "model.feed_forward.density=1"]
    language(run_dir := tmp_path_factory.mktemp("dense"), *small, "trainer.max_steps=40", "logger=[]")
    return run_dir


def test_a_run_starts_from_the_checkpoint_whatever_the_experiments_model(
    command, manifest, trained_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    data = [f"data.train={manifest}", f"data.val={manifest}", "data.workers=0", "trainer=cpu", "logger=[]"]
    rates = ["optim.lr=0", "finetune.learning_rates={joint:1e-6,*.bias:0}", "trainer.max_steps=2"]
    command(
        "train",
        "experiment=asr",
        "finetune=full",
        f"checkpoint={trained_run}",
        *data,
        *rates,
        "model.joint={dropout:0.2}",
    )
    source, result = Checkpoint.read(trained_run), Checkpoint.read(run_dir := tmp_path / "runs/asr-full")
    source.config["model"]["joint"]["dropout"] = 0.2
    assert (result.config["model"], result.tokenizer) == (source.config["model"], source.tokenizer)
    moved = {name for name in changed(trained_run, run_dir) if ".norm." not in name}  # but for batch statistics
    assert moved == {f"joint.{name}.weight" for name in ("encoder_projection", "predictor_projection", "output")}


def test_domain_adapts_the_encoders_matrices_alone_and_learns_new_letters(
    tune, manifest, trained_run, tmp_path, capsys
):
    (new := tmp_path / "new.jsonl").write_text(manifest.read_text().replace("one", "jedną"), "utf-8")
    sets = f"{{new:{new},old:{manifest}}}"
    tune("finetune=domain", f"data.train={sets}", "data.weights={new:3,old:1}", f"data.val={sets}")
    run_dir, log = tmp_path / "run", capsys.readouterr().err
    assert all(line in log for line in ("pieces kept, 3 new", "Loaded from", "New adapters", "Frozen", "step 0: val/"))
    model = seqtrain.load(run_dir, device="cpu").model
    linears = {f"{name}.weight" for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)}
    moved = changed(trained_run, run_dir)
    assert {name for name in moved ^ linears if name.startswith(("encoder", "features"))} == set()
    assert not seqtrain.load(run_dir / "checkpoints/last.ckpt").tokenizer.unknown_pieces("jedną")
    scores = metrics(run_dir)
    assert scores["val/old/wer"] < scores["val/new/wer"]
    assert scores["val/wer"] == pytest.approx((scores["val/old/wer"] + scores["val/new/wer"]) / 2)


@pytest.mark.parametrize("vocabulary", ["extend", "new"])
def test_parakeet_takes_another_vocabulary_and_keeps_its_blank_and_durations(tune, manifest, vocabulary, tmp_path):
    (new := tmp_path / "new.jsonl").write_text(manifest.read_text().replace("one", "jedną"), "utf-8")
    source = save_tiny_parakeet(tmp_path / "parakeet")
    recipe = ["finetune=domain", f"finetune.vocabulary={vocabulary}", "optim.lr=0", "trainer.max_steps=1"]
    tune(*recipe, f"checkpoint={source}", f"data.train={new}", "data.val=null")
    before, after = (seqtrain.load(path, device="cpu") for path in (source, tmp_path / "run"))
    assert after.tokenizer.decode(after.tokenizer.encode("two jedną")) == "two jedną"
    assert_close(*(model.joint.output.weight[model.blank :] for model in (after.model, before.model)))


@pytest.fixture(scope="module")
def translation(command, tmp_path_factory):
    pairs = tmp_path_factory.mktemp("pairs") / "eight.tsv"
    pairs.write_text(
        "".join(f"{source}\t{target}\n" for source, target in read_pairs("demo:val", None, None)[:8]), "utf-8"
    )
    common = ["experiment=translate_demo", f"data.train={pairs}", f"data.val={pairs}", "data.test=null", "logger=[]"]
    return lambda run_dir, *overrides: command("train", f"run_dir={run_dir}", *common, "data.buckets=1", *overrides)


@pytest.fixture(scope="module")
def offline(translation, tmp_path_factory):
    small = ["model.policy.kind=offline", "model.encoder_layers=1", "model.decoder_layers=1", "trainer.max_steps=60"]
    translation(run_dir := tmp_path_factory.mktemp("offline"), *small)
    return run_dir


def test_simultaneous_keeps_the_offline_model_and_learns_to_hurry(translation, offline, device, tmp_path):
    recipe = ["finetune=simultaneous", f"checkpoint={offline}", "model.latency.mean_weight=1", "trainer.max_steps=30"]
    translation(tmp_path, *recipe, "finetune.freeze=[encoder]", f"trainer.accelerator={device.type}")
    assert seqtrain.load(tmp_path).model.policy.is_learned
    assert not any(name.startswith("encoder.") for name in changed(offline, tmp_path))
    assert metrics(tmp_path)["val/dal"] < metrics(offline)["val/dal"] / 2


def test_a_translator_with_an_extended_vocabulary_still_translates(translation, offline, tmp_path):
    recipe = ["finetune=full", f"checkpoint={offline}", "finetune.vocabulary=extend", "data.train=demo:test"]
    translation(tmp_path, *recipe, "trainer.max_steps=1", "trainer.num_sanity_val_steps=0")
    translator = seqtrain.load(tmp_path)
    assert len(translator.tokenizer) > len(seqtrain.load(offline).tokenizer)
    assert translator.model.ends_word.tolist() == [*translator.tokenizer.ends_word, False]
    assert metrics(tmp_path)["val/bleu"] > 0.9 * metrics(offline)["val/bleu"] > 50


def test_prune_saves_a_sparse_model_that_scores_as_it_was_validated(language, dense, device, tmp_path):
    recipe = ["finetune=prune", f"checkpoint={dense}", "finetune.prune.block_size=16", "finetune.prune.end_share=1"]
    steps = ["trainer.max_steps=8", "trainer.val_check_interval=2", "finetune.prune.every_n_steps=3", "optim.lr=1e-6"]
    language(tmp_path, *recipe, *steps, "logger=csv", f"trainer.accelerator={device.type}", "checkpoints.keep_best=3")
    with (tmp_path / "csv/version_0/metrics.csv").open() as file:
        validated = [float(row["val/bpb"]) for row in csv.DictReader(file) if row["val/bpb"]]
    assert validated[0] < validated[3] == pytest.approx(metrics(tmp_path)["val/bpb"], rel=1e-4)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
    for name in ("best.ckpt", "last.ckpt"):
        layers = seqtrain.load(tmp_path / "checkpoints" / name).model.blocks[1].feed_forward
        assert (layers.input.weight.shape, layers.output.layout.density) == ((16, 16, 16), 0.25)


@pytest.mark.parametrize(
    "variant", ["model.ngrams.sparse=true", "cuda_graphs=true", pytest.param("compile=true", marks=pytest.mark.slow)]
)
def test_unfreezing_adapters_and_pruning_work_together(language, dense, variant, device, tmp_path):
    recipe = ["finetune=prune", f"checkpoint={dense}", "finetune.prune.block_size=16", "finetune.prune.every_n_steps=2"]
    recipe += ["finetune.freeze=[embedding,blocks.0]", "finetune.unfreeze_after=4", "finetune.lora.layers=[*.query]"]
    recipe += ["trainer.max_steps=10", "logger=[]", "model.ngrams.dropout=0", f"trainer.accelerator={device.type}"]
    recipe += ["trainer.precision=32-true"]
    if "sparse" in variant:  # with no moments and no decay, a dense table's unused rows stay put too
        recipe += ["optim.betas=[0.0,0.0]", "optim.weight_decay=0"]
    language(tmp_path / "fast", *recipe, variant)
    assert changed(dense, tmp_path / "fast") == set(Checkpoint.read(tmp_path / "fast").weights)
    language(tmp_path / "plain", *recipe, "cuda_graphs=false")
    assert_close(metrics(tmp_path / "fast"), metrics(tmp_path / "plain"), rtol=1e-3, atol=0)


def test_every_linear_layer_of_a_language_model_takes_an_adapter(language, dense, tmp_path):
    recipe = ["finetune=full", f"checkpoint={dense}", "finetune.freeze=[*]", "finetune.lora.layers=[*]"]
    language(tmp_path, *recipe, "finetune.learning_rates={output.weight:0}", "trainer.max_steps=3", "logger=[]")
    assert changed(dense, tmp_path) == set(Checkpoint.read(dense).weights) - {"embedding.table.weight"}


def test_text_that_the_kept_vocabulary_cannot_spell_is_refused(tune, manifest, tmp_path):
    (upper := tmp_path / "upper.jsonl").write_text(manifest.read_text().replace("one", "ONE"))
    with pytest.raises(SystemExit, match=r"cannot spell .*ONE.*finetune\.vocabulary=extend"):
        tune("finetune=full", f"data.train={upper}")


def test_a_second_fine_tuning_keeps_the_normalization_and_reports_layers_by_number(tune, tmp_path, capsys):
    tune("finetune=domain", "finetune.lora=null", "normalization=lower", f"run_dir={tmp_path}/first")
    parts = ["model.encoder.layers=2", "finetune.replace=[encoder.blocks.1]", "finetune.freeze=[encoder]"]
    tune("finetune=full", f"checkpoint={tmp_path}/first", *parts)
    assert Checkpoint.read(tmp_path / "run").config["normalization"] == "lower"
    log = capsys.readouterr().err
    assert "parameters in encoder.blocks.1\n" in log
    assert "parameters in encoder.subsampling, encoder.blocks.0\n" in log


def test_named_texts_score_as_they_do_alone(command, dense, tmp_path):
    for name, text in {"long": LINE * 3, "short": "Achilles"}.items():
        (tmp_path / name).write_text(text)
    sets = {"long": f"{tmp_path}/long", "short": f"{tmp_path}/short"}
    for name, data in (sets | {"both": "{{long:{long},short:{short}}}".format(**sets)}).items():
        command(
            "evaluate",
            f"checkpoint={dense}",
            f"data.test={data}",
            f"run_dir={tmp_path}/of_{name}",
            f"data.cache_dir={tmp_path}/tokens",
        )
    for name in sets:
        assert metrics(tmp_path / "of_both")[f"test/{name}/bpb"] == pytest.approx(
            metrics(tmp_path / f"of_{name}")["test/bpb"], rel=1e-5
        )


def test_a_part_that_is_replaced_need_not_fit(tune, trained_run, tmp_path):
    tune(
        "finetune=full",
        "model.ctc_weight=0",
        "model.joint.dim=24",
        "finetune.replace=[joint,ctc_output]",
        "finetune.freeze=[*]",
    )
    assert {name.partition(".")[0] for name in changed(trained_run, tmp_path / "run")} == {"joint"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "needs both checkpoint=SOURCE and finetune=RECIPE"),
        ("finetune=full experiment=lm_demo", "is a speech model: use experiment=asr"),
        ("finetune=full model=conformer_small", "leave out model="),
        ("finetune=full model.joint.dim=24", "the shapes differ in joint"),
        ("finetune=full model.encoder.layers=3", "the checkpoint lacks encoder.blocks.1, encoder.blocks.2[.;]"),
        ("finetune=full finetune.freeze=[encoder.block.0]", "there are encoder.subsampling"),
        ("+finetune.freeze=[encoder]", "name one too, such as finetune=full"),
        ("finetune=full finetune.lora=true", "finetune.lora holds settings"),
        ("finetune=mwer finetune.mwer=4", "finetune.mwer holds settings"),
        ("finetune=full finetune.lora.rank=4", "needs its layers named"),
        ("finetune=simultaneous", "for a translation model, and the checkpoint is a speech model"),
        ("finetune=full model.features.hop_ms=20", "part of the checkpoint's architecture"),
        ("finetune=full ~model.encoder.bias", "give a setting its whole value"),
        ("finetune=full tokenizer.kind=bpe", "finetune.vocabulary=new"),
        ("finetune=full finetune.freeze=[encoder,decoder]", "'decoder' matches no parameter"),
        ("finetune=full finetune.freeze=[*]", "nothing to train"),
        ("finetune=full finetune.unfreeze_after=5", "beside finetune.freeze"),
        ("finetune=full finetune.lora.layers=[predictor]", "matches no dense linear layer"),
        ("finetune=full finetune.learning_rates={decoder:0.1}", "matches no parameter"),
        ("finetune=prune", "only a language model"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tune, overrides, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        tune(*overrides.split())
    assert not (tmp_path / "run").exists()
