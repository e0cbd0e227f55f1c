import gzip
import json

import pytest
import soundfile
import torch

from seqtrain.data.corpus import read_corpus
from tests.e2e.tiny_runs import metrics, read, start, tiny_settings


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "l'été, (2)").mkdir()
    return folder


@pytest.fixture
def clips(manifest, folder):
    """A file for each utterance, with one manifest that has the durations and one that has not."""
    entries = []
    for number, item in enumerate(read_corpus(str(manifest))):
        soundfile.write(folder / f"{number}.flac", item.read(16000), 16000)
        entries.append({"audio_filepath": f"{number}.flac", "text": item.text, "duration": item.duration})
    (folder / "timed.jsonl").write_text("\n".join(map(json.dumps, entries)))
    (folder / "bare.jsonl").write_text("\n".join(json.dumps(entry | {"duration": None}) for entry in entries))
    return sorted(folder.glob("*.flac"))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:2000])


def save_awkwardly(path, text):
    path.write_bytes(gzip.compress(text.removesuffix("\n").replace("\n", "\r\n").encode("utf-8-sig")))
    return path


def test_a_table_trains_with_batches_of_empty_transcripts_and_evaluation_keeps_long_items(train, manifest, tmp_path):
    items = sorted(read_corpus(str(manifest)), key=lambda item: item.duration)
    rows = [f"{item.path},{item.offset},{item.duration},{item.text * (item is items[0])}\r\n" for item in items]
    table = tmp_path / "mes données, 2.CSV.gz"
    table.write_bytes(gzip.compress("".join(["path,offset,duration,text\r\n", *rows]).encode("utf-8-sig")))
    alone = ["data.batch_seconds=0.1", "trainer.max_steps=8", f"data.max_duration={items[4].duration}"]
    train(tmp_path / "run", f"data.train={table}", f"data.test={table}", *alone)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test/wer"] >= 0
    assert len((tmp_path / "run/test_transcripts.jsonl").read_text().splitlines()) == 8


@pytest.mark.parametrize(("listing", "workers"), [("timed.jsonl", 0), ("timed.jsonl", 2), ("bare.jsonl", 0)])
@pytest.mark.slow
def test_one_corrupt_file_is_named_skipped_and_counted_and_many_stop(
    command, train, clips, folder, capsys, listing, workers
):
    settings = [f"data.{split}={folder / listing}" for split in ("train", "val", "test")]
    settings += [f"data.workers={workers}", "data.batch_seconds=5", "data.repeat=2", "data.buckets=1"]
    cut_short(clips[3])
    train(folder / "one", *settings)
    printed = capsys.readouterr().err
    named = [line.partition(":")[0] for line in printed.splitlines() if f"{clips[3]}: cannot read the audio" in line]
    assert named == ["train", "val", "test"]
    assert metrics(folder / "one")["val/skipped"] == 1
    evaluate = ["evaluate", f"checkpoint={folder / 'one'}", f"data.test={folder / listing}", f"data.workers={workers}"]
    command(*evaluate, f"run_dir={folder / 'scores'}")
    assert metrics(folder / "scores")["test/skipped"] == 1
    assert len((folder / "scores/test_transcripts.jsonl").read_text().splitlines()) == 7

    cut_short(clips[5])
    with pytest.raises(SystemExit, match="train: 2 of 8 items cannot be read"):
        train(folder / "two", *settings)
    with pytest.raises(SystemExit, match="test: 2 of 8 items cannot be read"):
        command(*evaluate, f"run_dir={folder / 'scores'}")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2 inputs were skipped"):
        command("predict", f"checkpoint={folder / 'one'}", f"input={folder / listing}")
    assert len(capsys.readouterr().out.splitlines()) == 6


def test_a_corrupt_recording_is_one_file_however_many_segments_it_has(train, clips, folder, capsys):
    (folder / "wav.scp").write_text("".join(f"{clip.stem} {clip}\n" for clip in clips[:3]))
    segments = [(clip, start) for clip in range(3) for start in range(3)]
    (folder / "segments").write_text("".join(f"u{c}{s} {c} 0.{s} 0.{s + 3}\n" for c, s in segments))
    (folder / "text").write_text("".join(f"u{c}{s} one\n" for c, s in segments))
    clips[1].write_text("not audio")
    train(folder / "run", f"data.train={folder}", f"data.test={folder}", "trainer.max_steps=1")
    assert capsys.readouterr().err.count(f"train: skipped {clips[1]}") == 1
    assert metrics(folder / "run")["test/skipped"] == 3


@pytest.mark.parametrize("kind", ["translation", "language"])
def test_text_saved_awkwardly_gives_the_clean_files_run(command, kind, folder, tmp_path, capsys):
    settings = [*tiny_settings(kind, tmp_path / "unused"), "trainer.max_steps=1", "data.val=null"]
    if kind == "translation":
        sources = "".join(f"grün {n} blau\n" for n in range(6)) + "lang " * 20 + "\n"
        targets = "".join(f"green {n} blue\n" for n in range(7))
        (tmp_path / "a.de").write_text(sources)
        (tmp_path / "a.en").write_text(targets)
        odd_spaces = sources.replace(" 1", "\t1").replace(" 2", "\u20282").replace(" 3", "\r3")
        save_awkwardly(folder / "a.DE.gz", odd_spaces)
        save_awkwardly(folder / "a.EN.GZ", targets)
        clean, awkward = tmp_path / "a", folder / "a"
        settings += ["data.source=de", "data.target=en", "data.max_length=15"]
    else:
        (clean := tmp_path / "a.txt").write_text(text := "".join(f"grün {n}\n" for n in range(40)))
        awkward = save_awkwardly(folder / "a.TXT.gz", text)
        settings += [f"data.cache_dir={folder}"]
    for name, data in {"clean": clean, "awkward": awkward}.items():
        command("train", *settings, f"data.train={data}", f"data.test={data}", f"run_dir={folder / name}")
    assert metrics(folder / "awkward") == metrics(folder / "clean")
    assert all(map(torch.equal, *(read(folder / name)["weights"].values() for name in ("clean", "awkward"))))
    if kind == "translation":
        assert "train: left out 1 of 7 pairs" in capsys.readouterr().err
        assert len((folder / "awkward/test_translations.jsonl").read_text().splitlines()) == 7


@pytest.mark.parametrize(
    ("kind", "files", "message"),
    [
        ("speech", {"wav.scp": b"talk sox talk.sph -t wav - |\n"}, "wav.scp, line 1: talk is a command"),
        ("speech", {"a.json": b'\n{"audio_filepath": "z.wav", "text": ""}'}, "a.json, line 2: no audio file"),
        ("speech", {"a.json": b'{"text": "",\n'}, "a.json, line 1: expected one JSON object"),
        ("translation", {"a": b"", "a.de": b"a\nb\n", "a.en": b"a"}, r"a.de has 2 lines, but .*a.en has 1"),
        ("translation", {"a.tsv": b"a\tb\ncaf\xe9\tc\n"}, "a.tsv, line 2: not UTF-8"),
        ("language", {"a.jsonl": b'{"text": "a"}\n{"body": "b"}\n'}, 'a.jsonl, line 2: no "text" field'),
        ("language", {"a.txt": b"a\ncaf\xe9\n"}, "a.txt, line 2: not UTF-8"),
    ],
)
def test_a_mistake_in_the_data_ends_the_command_with_a_message_before_training(
    command, manifest, folder, kind, files, message
):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    settings = [*tiny_settings(kind, manifest), f"data.test={folder / next(iter(files))}", f"run_dir={folder / 'run'}"]
    with pytest.raises(SystemExit, match=f"^seqtrain: error: .*{message}"):
        command("train", *settings, *["data.source=de", "data.target=en"] * (kind == "translation"))
    assert not list((folder / "run").glob("checkpoints/*"))


@pytest.mark.slow
def test_a_workers_error_is_a_message_and_a_status(trained_run, clips, folder):
    for clip in clips:
        cut_short(clip)
    settings = [f"checkpoint={trained_run}", f"data.test={folder / 'timed.jsonl'}"]
    status, output = start(folder / "log", "evaluate", *settings, "data.workers=2", f"run_dir={folder / 'a'}").wait()
    assert status == 1
    assert "2 of 8 items cannot be read" in output
    assert "Traceback" not in output
