import json

import numpy as np
import pytest
import soundfile

from seqtrain.data.audio import read_audio
from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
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
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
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
    first = read_corpus(str(test_data / "an4" / "dev.jsonl"))[0]
    assert (first.text, len(first.read(16000))) == ("enter five", 24000)


def test_stereo_is_averaged_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "s.wav", np.stack([0.6 * tone(44100), 0.2 * tone(44100)], axis=1), 44100)
    np.testing.assert_allclose(read_audio(tmp_path / "s.wav", 16000)[50:-50], 0.4 * tone(16000)[50:-50], atol=1e-3)
