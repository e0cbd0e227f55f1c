import json

import numpy as np
import pytest
import soundfile

import seqtrain
from seqtrain.data.corpus import read_corpus

RATE, SILENCE = 8000, 0.8


@pytest.fixture(scope="module")
def utterances(manifest):
    return read_corpus(str(manifest))


@pytest.fixture(scope="module")
def long_file(utterances, tmp_path_factory):
    """The utterances with silence between them, and where each word's utterance lies in it."""
    path, parts, places = tmp_path_factory.mktemp("long") / "long.flac", [], []
    for utterance in utterances:
        start = sum(map(len, parts)) / RATE
        places += [(word, start, start + utterance.duration) for word in utterance.text.split()]
        parts += [utterance.read(RATE), np.random.default_rng(0).normal(0, 1e-3, round(SILENCE * RATE))]
    soundfile.write(path, np.concatenate(parts), RATE)
    return path, places


@pytest.fixture
def predict(command, trained_run, capsys):
    def run(*settings):
        command("predict", f"checkpoint={trained_run}", *settings)
        return capsys.readouterr().out

    return run


def entries_of(output):
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("setting", ["decoding.beam_size=1", "decoding.beam_size=3", "align=true"])
def test_jsonl_times_the_words_of_each_segment_within_its_file(predict, manifest, utterances, tmp_path, setting):
    output = predict(f"input={manifest}", "format=jsonl", setting)
    for entry, utterance in zip(entries_of(output), utterances, strict=True):
        assert [word["word"] for word in entry["words"]] == utterance.text.split()
        times = [time for word in entry["words"] for time in (word["start"], word["end"])]
        assert times == sorted(times)
        assert utterance.offset <= times[0] < times[-1] <= utterance.offset + utterance.duration + 1e-3
        assert all(0 < word["confidence"] <= 1 for word in entry["words"])
    (tmp_path / "heard.jsonl").write_text(output)
    assert read_corpus(str(tmp_path / "heard.jsonl")) == utterances


def test_a_long_file_gives_the_same_words_from_python_and_in_every_format(predict, trained_run, long_file):
    path, _ = long_file
    words = seqtrain.load(trained_run).transcribe_words(path)
    assert words[-1].start > 10
    (entry,) = entries_of(predict(f"input={path}", "format=jsonl"))
    assert [tuple(word.values()) for word in entry["words"]] == [(*x[:3], round(x.confidence, 4)) for x in words]
    assert predict(f"input={path}") == f"{path}\t{entry['text']}\n"
    cues = [cue.split("\n") for cue in predict(f"input={path}", "format=srt").strip().split("\n\n")]
    assert " ".join(line for cue in cues for line in cue[2:]) == entry["text"]


def test_a_transcript_is_given_as_text_or_as_a_file(predict, trained_run, utterances, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", utterances[1].read(RATE), RATE)
    (tmp_path / "a.txt").write_text("one\n\ntwo\n", encoding="utf-8-sig")
    output = predict(f"input={path}", "text=one two")
    assert output == predict(f"input={path}", f"text_file={tmp_path}/a.txt")
    words = seqtrain.load(trained_run).align(path, "one two")
    assert [(x["word"], x["start"]) for x in json.loads(output)["words"]] == [word[:2] for word in words]
    assert "one" in predict(f"input={path}", "text=one two", "format=srt")


def test_subtitles_of_several_files_go_to_a_folder_and_overwrite_nothing(predict, utterances, tmp_path):
    for name, utterance in zip(("a.wav", "more/a.flac"), utterances, strict=False):
        (path := tmp_path / "audio" / name).parent.mkdir(exist_ok=True)
        soundfile.write(path, utterance.read(RATE), RATE)
    settings = [f"input={tmp_path}/audio", "format=srt"]
    with pytest.raises(SystemExit, match="need a file each"):
        predict(*settings)
    written = [tmp_path / "out" / name for name in ("a.srt", "more/a.srt")]
    assert predict(*settings, f"output={tmp_path}/out").split() == list(map(str, written))
    for path, utterance in zip(written, utterances, strict=False):
        assert [word for word in path.read_text().split() if word.isalpha()] == utterance.text.split()
    with pytest.raises(SystemExit, match="exists already"):
        predict(*settings, f"output={tmp_path}/out")
    soundfile.write(tmp_path / "audio" / "a.flac", utterances[0].read(RATE), RATE)
    with pytest.raises(SystemExit, match="would both get"):
        predict(*settings, f"output={tmp_path}/other")


def test_a_transcript_that_cannot_be_aligned_is_named_and_skipped(predict, manifest, tmp_path, capsys):
    entries = entries_of(manifest.read_text())[:3]
    entries[1]["text"] = "Ünknown"
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, entries)))
    with pytest.raises(SystemExit, match=f"1 input was skipped.*@{entries[1]['offset']}: .*cannot spell 'Ü"):
        predict(f"input={tmp_path}/m.jsonl", "align=true")
    assert [entry["text"] for entry in entries_of(capsys.readouterr().out)] == [entries[0]["text"], entries[2]["text"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("format=vtt", "format must be one of"),
        ("format=jsonl input=-", "audio files as input"),
        ("format=text align=true", "has no times"),
        ("align=hello", "goes in text="),
        ("text=7", "cannot serve 8 recordings"),
        ("text=one text_file=a.txt", "not both"),
        ("text_file=nowhere.txt", "nowhere.txt"),
        ("output=out", "output is a folder for format=srt"),
        ("format=srt decoding.beam_size=2 decoding.n_best=2", "no N-best list"),
        ("decoding.window_seconds=long", "must be a number"),
    ],
)
def test_predict_names_the_mistake(predict, manifest, settings, message):
    with pytest.raises(SystemExit, match=message):
        predict(f"input={manifest}", *settings.split())
