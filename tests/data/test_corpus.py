import json

import numpy as np
import pytest
import soundfile

from seqtrain.data import corpus
from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.data.speech_module import SpeechData
from seqtrain.data.utterance import Utterance

RAMP = np.arange(16000, dtype=np.float32) / 32768
GOOD_LINE = '{"audio_filepath": "a.wav", "text": "fine"}'


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "a.wav", RAMP, 16000)
    return tmp_path


def read_lines(folder, *lines, **options):
    (folder / "m.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return read_corpus(str(folder / "m.jsonl"), **options)


def test_offset_and_duration_cut_the_file(folder):
    entries = [{}, {"offset": 0.25}, {"offset": 0.5, "duration": 0.125}, {"duration": "0.5"}]
    utterances = read_lines(folder, *(json.dumps({"audio_filepath": "a.wav", "text": "", **e}) for e in entries))
    for utterance, expected in zip(utterances, [RAMP, RAMP[4000:], RAMP[8000:10000], RAMP[:8000]], strict=True):
        np.testing.assert_array_equal(utterance.read(16000), expected)


def test_a_manifest_saved_on_windows_reads_the_same(folder):
    line = '{"audio_filepath": "a.wav", "text": " cafe\u0301\u00a0au\u2028 lait\\u0000"}'
    assert read_lines(folder, f"\ufeff{line}\r", "\r", line) == [Utterance(folder / "a.wav", 1.0, "café au lait")] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"audio_filepath": "a.wav",', "one JSON object a line"),
        (f"[{GOOD_LINE}]", "not a list"),
        ('{"audio": "a.wav", "text": ""}', 'no "audio_filepath" field'),
        ('{"audio_filepath": "a.wav"}', 'no "text" field'),
        ('{"audio_filepath": "a.wav", "text": null}', '"text" must be a string'),
        ('{"audio_filepath": "a.wav", "text": "\\ud83d"}', "half of a character"),
        ('{"audio_filepath": "b.wav", "text": ""}', "no audio file at .*b.wav"),
        ('{"audio_filepath": "a.wav", "text": "", "duration": "1,5"}', '"duration" must be a number'),
        ('{"audio_filepath": "a.wav", "text": "", "duration": -1}', '"duration" must be a number'),
        ('{"audio_filepath": "a.wav", "text": "", "offset": 3}', "past the end"),
    ],
)
def test_a_bad_line_is_named(folder, line, message):
    with pytest.raises(InputError, match=f"m.jsonl, line 3: .*{message}"):
        read_lines(folder, GOOD_LINE, "", line)


def test_unusable_sources_are_named(folder):
    (folder / "empty.jsonl").touch()
    (folder / "wide.jsonl").write_text(GOOD_LINE, encoding="utf-16")
    problems = {
        "empty.jsonl": "no utterances",
        "wide.jsonl": "not UTF-8",
        "gone.jsonl": "no such file",
        "a.wav": "expected a .jsonl",
        "": "no .*trans.txt",
    }
    for name, message in problems.items():
        with pytest.raises(InputError, match=f"{name}(, line 1)?: .*{message}"):
            read_corpus(str(folder / name))


def test_transcription_takes_files_folders_and_bare_manifests(folder):
    (folder / "more").mkdir()
    soundfile.write(folder / "more" / "B.FLAC", RAMP, 16000)
    (folder / "._a.wav").write_text("a resource fork")
    found = read_corpus([str(folder), str(folder / "a.wav")], need_text=False)
    assert [utterance.path.name for utterance in found] == ["a.wav", "B.FLAC", "a.wav"]
    assert read_lines(folder, '{"audio_filepath": "a.wav"}', need_text=False) == found[:1]


def test_librispeech_layout(tmp_path):
    chapter = tmp_path / "dev" / "19" / "198"
    chapter.mkdir(parents=True)
    soundfile.write(chapter / "19-198-0000.flac", RAMP, 16000)
    (chapter / "19-198.trans.txt").write_text("19-198-0000 IT'S  HERE\n")
    assert read_corpus(str(tmp_path)) == [Utterance(chapter / "19-198-0000.flac", 1.0, "IT'S HERE")]
    (chapter / "19-198.trans.txt").write_text("19-198-0000 HERE\n19-198-0001 GONE\n")
    with pytest.raises(InputError, match=r"trans.txt, line 2: .*0001.flac"):
        read_corpus(str(tmp_path))


def test_real_corpora(test_data):
    assert len(read_corpus(str(test_data / "librispeech"))) == 38
    assert len(read_corpus(str(test_data / "common_voice"), need_text=False)) == 16
    spoken = read_corpus(str(test_data / "common_voice" / "validated.tsv"))
    assert [utterance.text.count('"') for utterance in spoken] == [4, 2, 2] + [0] * 13
    assert all(abs(len(utterance.read(16000)) / 16000 - utterance.duration) < 0.03 for utterance in spoken)
    first = read_corpus(str(test_data / "an4" / "dev.jsonl"))[0]
    assert (first.text, len(first.read(16000))) == ("enter five", 24000)


def test_paths_may_be_relative_to_the_working_directory(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "lists").mkdir()
    assert read_lines(folder / "lists", GOOD_LINE)[0].path.resolve() == folder / "a.wav"


def test_missing_files_are_found_among_many_and_counted(folder):
    for number in range(30):
        (folder / f"{number}.wav").symlink_to("gone.wav" if number == 20 else "a.wav")
    (folder / "30.wav").mkdir()
    lines = [json.dumps({"audio_filepath": f"{number}.wav", "duration": 1, "text": ""}) for number in range(32)]
    assert len(read_lines(folder, *lines[:20])) == 20
    with pytest.raises(InputError, match=r"line 21: no audio file at .*20.wav; 2 more are missing"):
        read_lines(folder, *lines)


@pytest.mark.parametrize("workers", [0, 2])
def test_one_corrupt_header_is_named_and_skipped_and_many_stop(folder, workers, warnings, monkeypatch):
    monkeypatch.setattr(corpus, "_HEADERS_AT_ONCE", 2)
    names = ["a.wav", "bad.wav", "bad.wav", "short.wav", "a.wav", "worse.wav"]
    soundfile.write(folder / "short.wav", RAMP[:4000], 16000)
    for name in ("bad.wav", "worse.wav"):
        (folder / name).write_text("not audio")

    def read(names, share):
        (folder / "m.csv").write_text("".join(f"{name},one\n" for name in names))
        data = SpeechData(train=str(folder / "m.csv"), min_duration=0.1, unreadable_share=share, workers=workers)
        used = sorted(index for plan in data.samplers["train"] for index in plan.indices)
        assert sorted([*used, *data.skipped("train")]) == list(range(len(names)))
        return data.utterances["train"].durations[used].tolist()

    assert read(names[:5], 0.01) == [1, 0.25, 1]
    assert f"m.csv, line 2: {folder}/bad.wav" in warnings[0]
    assert read(names, 0.5) == [1, 0.25, 1]
    for listed, share, count in [(names, 0.01, "3 of 6"), (names[:3], 0.01, "2 of 3"), (names[:5], 0, "1 of 5")]:
        with pytest.raises(InputError, match=rf"(?s)m.csv, line .*{count} .*too many"):
            read(listed, share)


def test_a_caller_is_told_of_each_corrupt_file(folder):
    soundfile.write(cut := folder / "cut.flac", np.random.default_rng(0).uniform(-1, 1, 30000), 16000)
    cut.write_bytes(cut.read_bytes()[:30000])
    problems = []
    assert [item.path.name for item in read_corpus(str(folder), need_text=False, skip=problems.append)] == ["a.wav"]
    assert problems == [f"{cut}: cannot read the audio: the file is truncated"]
    with pytest.raises(InputError, match="truncated"):
        read_corpus(str(folder), need_text=False)
