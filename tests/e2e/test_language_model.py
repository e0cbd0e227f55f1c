import io
import json
import math
import sys

import pytest
import torch

import seqtrain

LINE = "Sing, O goddess: the anger of Achillés.\n"


def metrics(run_dir):
    return json.loads((run_dir / "metrics.json").read_text())


def scores(run_dir, split):
    return [json.loads(line) for line in (run_dir / f"{split}_scores.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "verse.txt"
    path.write_text(LINE * 100, "utf-8")
    return path


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return f"data.cache_dir={tmp_path_factory.mktemp('tokens')}"


@pytest.fixture(scope="module")
def train(command, text, cache):
    small = ["experiment=lm_demo", "model.context=64", "data.batch_tokens=128", "trainer.max_steps=3", "logger=[]"]
    data = [f"data.train={text}", cache, "model.ngrams.buckets=256"]
    return lambda run_dir, *overrides: command("train", f"run_dir={run_dir}", *small, *data, *overrides)


@pytest.fixture(scope="module")
def evaluate(command, cache):
    return lambda run, data, run_dir, *overrides: command(
        "evaluate", f"checkpoint={run}", f"data.test={data}", f"run_dir={run_dir}", "data.workers=0", cache, *overrides
    )


@pytest.fixture(scope="module")
def trained_run(train, tmp_path_factory):
    train(run_dir := tmp_path_factory.mktemp("run"), "trainer.max_steps=60", "trainer.val_check_interval=30")
    return run_dir


def test_the_model_learns_and_evaluate_repeats_its_score(trained_run, evaluate, text, tmp_path):
    assert list(metrics(trained_run)) == ["val/bpb"]
    assert metrics(trained_run)["val/bpb"] < 0.5
    (tmp_path / "end.txt").write_bytes(text.read_bytes()[-410:])
    evaluate(trained_run, tmp_path / "end.txt", tmp_path)
    assert metrics(tmp_path)["test/bpb"] == pytest.approx(metrics(trained_run)["val/bpb"], rel=1e-3)


def test_bits_per_byte_is_the_cost_of_every_byte_from_the_first(trained_run, evaluate, tmp_path):
    (tmp_path / "short.txt").write_bytes(content := b"\xffSing, O \xc3")
    evaluate(trained_run, tmp_path / "short.txt", tmp_path, "data.raw=true")
    logits = seqtrain.load(trained_run, device="cpu").model(torch.tensor([[256, *content[:-1]]]))[0]
    nats = torch.nn.functional.cross_entropy(logits, torch.tensor(list(content))).item()
    assert metrics(tmp_path)["test/bpb"] == pytest.approx(nats / math.log(2), rel=1e-4)


@pytest.mark.parametrize("kind", ["bytes", "bpe"])
def test_a_model_that_knows_nothing_pays_for_each_label_once(kind, train, evaluate, tmp_path):
    train(tmp_path / "run", f"tokenizer.kind={kind}", "tokenizer.vocab_size=300")
    saved = torch.load(path := tmp_path / "run/checkpoints/best.ckpt", weights_only=True)
    saved["weights"]["output.weight"].zero_()
    torch.save(saved, path)
    texts = [LINE * 9, " 日本▁ \r\n", "x", LINE * 4]
    (tmp_path / "test.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer, size = seqtrain.load(path).tokenizer, len("".join(texts).encode())
    bits = sum(len(tokenizer.encode(text)) for text in texts) * math.log2(len(tokenizer) + 1)
    for overlap in (0, 0.7):
        evaluate(path, tmp_path / "test.jsonl", folder := tmp_path / str(overlap), f"data.overlap={overlap}")
        assert metrics(folder)["test/bpb"] == pytest.approx(bits / size, rel=1e-5)
        last = scores(folder, "test")[-1]
        assert last["offset"] + last["bytes"] == size


def test_predict_continues_a_text_a_file_or_standard_input(command, trained_run, tmp_path, capsys, monkeypatch):
    prompt = LINE + "Sing, O"
    (tmp_path / "prompt.txt").write_text(prompt, "utf-8")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(prompt.encode())))
    expected = (LINE * 4)[:-1]
    greedy = ["decoding.temperature=0", f"decoding.max_tokens={len(expected.encode()) - len(prompt.encode())}"]
    for source in ([f"input={prompt}"], [f"input={tmp_path / 'prompt.txt'}"], []):
        capsys.readouterr()
        command("predict", f"checkpoint={trained_run}", *source, *greedy)
        assert capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize("prompt", ["", "~nobody said " + "so " * 200])
def test_predict_prints_what_the_generator_returns(prompt, command, trained_run, capsys):
    command("predict", f"checkpoint={trained_run}", f"input={prompt}", "decoding.seed=4", "decoding.max_tokens=9")
    assert capsys.readouterr().out == prompt + seqtrain.load(trained_run, seed=4).generate(prompt, max_tokens=9) + "\n"


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.ngrams.sparse=true", "model.memory.layers=[1]", "model.memory.keys=16", "model.memory.sparse=true"],
        ["model.patterns=[{kind:dense}]", "model.feed_forward.density=1", "model.ngrams.orders=[]"],
        ["model.activation_checkpointing=true", "model.dropout=0.1", "model.consistency_weight=1"],
        pytest.param(["compile=true", "model.activation_checkpointing=true"], marks=pytest.mark.slow),
    ],
    ids=["sparse tables", "dense", "checkpointing", "compiled"],
)
@pytest.mark.slow
def test_variants_learn(overrides, train, device, tmp_path):
    train(tmp_path, *overrides, f"trainer.accelerator={device.type}", "trainer.max_steps=10", "data.test_share=0.1")
    assert set(metrics(tmp_path)) == {"val/bpb", "test/bpb"}
    assert metrics(tmp_path)["test/bpb"] < 5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=missing.txt", "no such file"),
        ("model=translator_tiny", "task is language"),
        ("model.patterns=[{kind:window}]", "model settings: .*size"),
        ("tokenizer.kind=word", "one of bytes"),
        ("decoding.top_p=2", "decoding.top_p"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_run(override, message, command, text, cache, tmp_path):
    with pytest.raises(SystemExit, match=message):
        command("train", "experiment=lm", f"data.train={text}", cache, f"run_dir={tmp_path}", override)
    assert not list(tmp_path.iterdir())


def test_a_translators_setting_is_refused(command, trained_run):
    with pytest.raises(SystemExit, match="beam_size"):
        command("predict", f"checkpoint={trained_run}", "input=a", "decoding.beam_size=2")


@pytest.mark.slow
def test_the_demo_learns(command, cache, tmp_path):
    command("train", "experiment=lm_demo", f"run_dir={tmp_path}", cache)
    assert metrics(tmp_path)["val/bpb"] < 2.3
