import gzip
import json
import random
import tracemalloc

import numpy as np
import pytest

from seqtrain.data import clean_text, spans, text_module
from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.data.sampler import BatchPlan
from seqtrain.data.text_module import TextData
from seqtrain.data.windows import RandomWindows, ScoringWindows

BYTES = LosslessTokenizer()


@pytest.fixture
def build(tmp_path_factory):
    def build(tokenizer=BYTES, context=8, **settings):
        data = TextData(**{name: str(value) if name == "train" else value for name, value in settings.items()})
        data.build_datasets(tokenizer, context, build.cache)
        return data

    build.cache = tmp_path_factory.mktemp("cache") / "tokens"
    return build


def documents(data, split, tokenizer=BYTES):
    labels = data.datasets[split].parts[0].labels
    first, *others = np.split(labels, (labels == tokenizer.boundary).nonzero()[0])
    assert not len(first)
    return [tokenizer.decode(part) for part in others]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def jsonl(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def test_the_last_tenth_of_any_bytes_is_held_out(build, tmp_path):
    content = random.Random(0).randbytes(1000)
    data = build(train=write(tmp_path / "enwik", content), raw=True)
    assert {split: documents(data, split) for split in data.splits} == {
        "train": [content[:900]],
        "val": [content[900:]],
    }
    data = build(train=tmp_path / "enwik", raw=True, val_share=0.05, test_share=0.05)
    assert [documents(data, split) for split in data.splits] == [[content[:900]], [content[900:950]], [content[950:]]]
    assert build(train=tmp_path / "enwik", raw=True, val_share=0).splits == ["train"]
    data = build(train=tmp_path / "enwik", raw=True, val=str(write(tmp_path / "val.txt", b"other")))
    assert [documents(data, split) for split in data.splits] == [[content], [b"other"]]


def test_a_folder_is_its_visible_files_in_order(build, tmp_path):
    files = {
        "b.txt": b"two\r\n",
        "a/z.md": b"one",
        "c.JSONL": jsonl(["three", "", "four"]),
        "d.txt": b"",
        ".git/x": b"no",
    }
    for name, content in files.items():
        write(tmp_path / ".é, b" / name, content)
    assert documents(build(train=tmp_path / ".é, b", val_share=0), "train") == [b"one\n", b"two\n", b"three", b"four"]


@pytest.mark.parametrize("seed", range(10))
def test_jsonl_is_divided_between_lines_and_loses_none(seed, build, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "_CHUNK_BYTES", 7)
    rng = random.Random(seed)
    texts = ["".join(rng.choices('ab é\n\r\u2028"', k=rng.randint(1, 30))) for _ in range(40)]
    content = jsonl(texts, "body")
    content = rng.choice([content, b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n\r\n"), content[:-1]])
    data = build(train=write(tmp_path / "a.jsonl", content), field="body", test_share=rng.uniform(0.1, 0.3))
    assert [text.decode() for split in data.splits for text in documents(data, split)] == texts


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize("seed", range(12))
def test_however_a_file_is_saved_it_gives_the_clean_files_result(seed, suffix, build, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(clean_text, "_CHUNK_BYTES", rng.randint(1, 9))
    monkeypatch.setattr(text_module, "_SAMPLE_PARTS", 7)
    monkeypatch.setattr(text_module, "_SAMPLE_PART_BYTES", rng.choice([10, 60, 1000]))
    texts = ["".join(rng.choices("ab é\r\t\u2028", k=rng.randint(0, 30))) + "." for _ in range(40)]
    saved = clean = jsonl(texts) if suffix == ".jsonl" else "".join(f"{text}\n" for text in texts).encode()
    changes = [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: content[:-1],
        lambda content: b"\xef\xbb\xbf" + content,
        gzip.compress,
    ]
    chosen = [change for number, change in enumerate(changes) if number == seed or (seed > 3 and rng.random() < 0.6)]
    for change in chosen:
        saved = change(saved)
    name = "é, b" + rng.choice([str.upper, str.lower])(suffix + ".gz" * (gzip.compress in chosen))
    expected, actual = (
        build(train=path, test_share=0.2)
        for path in (write(tmp_path / f"a{suffix}", clean), write(tmp_path / name, saved))
    )
    assert list(actual.training_texts()) == list(expected.training_texts())
    for split in ("train", "val", "test"):
        assert documents(actual, split) == documents(expected, split)
    if suffix == ".txt":
        assert b"".join(documents(actual, split)[0] for split in actual.splits) == clean


def test_raw_text_is_only_unpacked(build, tmp_path):
    content = b"\xef\xbb\xbfa\r\n\xff"
    data = build(train=write(tmp_path / "a.gz", gzip.compress(content)), raw=True, val_share=0)
    assert documents(data, "train") == [content]


def test_pieces_are_learned_from_a_sample_of_the_training_part_alone(build, tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "_SAMPLE_PART_BYTES", 10)
    content = b"early " * 750 + b"later " * 750 + b"HELD\n" * 200
    sample = list(TextData(train=str(write(tmp_path / "a.txt", content))).training_texts())
    assert sum(map(len, sample)) < 1400
    assert set(b"".join(sample)) == set(b"early later")
    tokenizer = LosslessTokenizer.train(sample, "bpe", 300)
    data = build(tokenizer, train=tmp_path / "a.txt")
    assert b"".join(documents(data, split, tokenizer)[0] for split in data.splits) == content


def test_the_cache_follows_the_contents_and_the_tokenizer(build, tmp_path):
    def cached(name, content, tokenizer=BYTES, **settings):
        labels = (
            build(tokenizer, train=write(tmp_path / name, content), val_share=0, **settings)
            .datasets["train"]
            .parts[0]
            .labels
        )
        return labels.filename, labels.filename.stat().st_ino

    line = b'{"text": "abc", "title": "def"}'
    assert cached("a.txt", line) == cached("moved.txt", line)
    pieces = LosslessTokenizer.train([line], "bpe", 300)
    others = cached("a.txt", line.upper()), cached("a.jsonl", line), cached("a.jsonl", line, field="title")
    assert len({cached("a.txt", line), cached("a.txt", line, pieces), *others}) == 5


def test_a_large_corpus_is_never_in_memory(build, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "_CHUNK_BYTES", 1 << 14)
    path = write(tmp_path / "one line.txt", b"x" * ((1 << 23) - 1))
    tracemalloc.start()
    data = build(train=path, context=4096)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(len(data.datasets[split].parts[0].labels) - 1 for split in data.splits) == 1 << 23
    assert peak < 1 << 21


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.txt", b"", {}, "holds no text"),
        ("a.txt", b"abc", {}, "too small to divide"),
        ("a.txt", b"abc", {"val": "missing"}, "missing: no such file"),
        ("a.txt", b"abc", {"val_share": 0.5, "test_share": 0.5}, "nothing to train on"),
        ("a.txt", b"abc", {"overlap": 1}, "data.overlap"),
        ("a.txt", b"abc" * 9, {"batch_tokens": 0}, "must be positive"),
        ("a.txt.GZ", b"abc", {}, "cannot unpack it"),
        ("a.tar.gz", b"abc", {}, "is not plain text"),
        ("a.txt", "é\r\n".encode() * 30000 + b"caf\xe9\n", {}, "a.txt, line 30001: not UTF-8.*data.raw=true"),
        ("a.txt", b"a\ncaf\xc3", {}, "a.txt, line 2: not UTF-8"),
        ("a.jsonl", jsonl(["abc"] * 29) + b"{oops}\n", {}, r"a.jsonl, line 30: expected one JSON object"),
        ("a.jsonl", jsonl(["abc"] * 30, "body"), {}, 'line 1: no "text" field'),
        ("a.jsonl", jsonl(["abc", None] * 15), {}, "line 2: .* must be a string"),
        ("a.jsonl", b'\n{"text": "caf\xe9"}\n', {"val_share": 0}, "line 2: .*not UTF-8"),
        ("a.jsonl", jsonl([""] * 30), {}, "no line has any text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_nothing_half_written(name, content, settings, message, build, tmp_path):
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            build(train=write(tmp_path / name, content), **settings)
    assert not list(build.cache.glob("*.part"))


def test_scoring_windows_score_each_target_once_and_with_context():
    rng = random.Random(0)
    for _ in range(500):
        size, context, overlap = rng.randint(1, 99), rng.randint(1, 30), rng.choice([0, 0.5, 0.999, rng.random()])
        windows = ScoringWindows(np.arange(size + 1), context, overlap)
        batch = windows[BatchPlan(list(range(windows.count)), 0)]
        scored = [row[1 + first :].tolist() for row, first in zip(batch.labels, batch.first_scored, strict=True)]
        assert [label for row in scored for label in row] == list(range(1, size + 1))
        assert all(scored)
        assert batch.labels.shape[1] == 1 + min(size, context)
        assert (batch.first_scored[1:] >= int(overlap * context)).all()


def test_training_windows_start_anywhere():
    windows = RandomWindows(np.arange(30), 8, 16)
    batches = [windows[BatchPlan(list(range(windows.count)), seed)].labels for seed in range(100)]
    assert {start for batch in batches for start in batch[:, 0].tolist()} == set(range(22))
    assert all((batch.diff() == 1).all() for batch in batches)


@pytest.mark.parametrize(("batch_tokens", "rows"), [(3, 1), (30, 3), (2000, 250)])
def test_training_batches_have_one_shape_and_depend_on_the_seed_and_epoch_alone(batch_tokens, rows, build, tmp_path):
    path = write(tmp_path / "a.txt", random.Random(0).randbytes(1000))

    def epoch(seed, number):
        data = build(train=path, raw=True, batch_tokens=batch_tokens, seed=seed)
        data.resume_at(number, 0)
        return np.stack([batch.labels for batch in data.train_dataloader()])

    assert epoch(0, 1).shape[1:] == (rows, 9)
    assert np.array_equal(epoch(0, 1), epoch(0, 1))
    assert not any(np.array_equal(epoch(0, 1), other) for other in (epoch(0, 2), epoch(1, 1)))


def test_a_held_out_file_in_the_training_folder_is_not_trained_on(build, tmp_path):
    for name in ("a", "dev", "held/test", "z"):
        write(tmp_path / f"{name}.txt", name.encode() * 9 + b"\n")
    data = build(train=tmp_path, val=f"{tmp_path}/held/../dev.txt", test=str(tmp_path / "held"))
    assert documents(data, "train") == list(data.training_texts()) == [b"a" * 9 + b"\n", b"z" * 9 + b"\n"]
    on_purpose = build(train=tmp_path / "a.txt", val=str(tmp_path / "a.txt"))
    assert documents(on_purpose, "train") == documents(on_purpose, "val") == [b"a" * 9 + b"\n"]


def test_linked_folders_are_read_once(build, tmp_path):
    write(tmp_path / "corpus/a.txt", b"first")
    write(tmp_path / "elsewhere/b.txt", b"second")
    for name, target in [("more", "../elsewhere"), ("same", "../elsewhere"), ("up", ".")]:
        (tmp_path / "corpus" / name).symlink_to(target)
    assert documents(build(train=tmp_path / "corpus", val_share=0), "train") == [b"first\n", b"second\n"]


def test_a_run_inside_the_corpus_is_refused(build, tmp_path):
    write(tmp_path / "a.txt", b"text")
    write(tmp_path / "run/checkpoints/last.ckpt", b"weights")
    with pytest.raises(InputError, match="keep runs and models outside"):
        build(train=tmp_path)
