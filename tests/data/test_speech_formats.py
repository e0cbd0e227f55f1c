"""One small corpus, in each form that people have it."""

import csv
import gzip
import io
import json
import shutil
import tarfile

import numpy as np
import pytest
import soundfile
from torchaudio.datasets import librispeech

from seqtrain.data.corpus import read_corpus
from seqtrain.data.errors import InputError
from seqtrain.data.speech_module import SpeechData
from seqtrain.data.utterance import Utterance

TEXTS = {"a": '"Café," she said; "no"', "b": '"Unclosed, this', "c": ""}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mes données, 2").mkdir()
    (folder / "clips").mkdir()
    for name in TEXTS:
        soundfile.write(folder / "clips" / f"{name}.WAV", np.zeros(8000), 8000)
    return folder


def expected(folder):
    return [Utterance(folder / "clips" / f"{name}.WAV", 1.0, text) for name, text in TEXTS.items()]


def table(rows, **options):
    csv.writer(content := io.StringIO(), lineterminator="\n", **options).writerows(rows)
    return content.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


ROWS = [(f"clips/{name}.WAV", text) for name, text in TEXTS.items()]
COMMON_VOICE = [("client_id", "path", "sentence", "age"), *(("x", f"{n}.WAV", text, "") for n, text in TEXTS.items())]
FORMS = {
    "manifest": {"a.json": "".join(json.dumps({"audio_filepath": path, "text": text}) + "\n" for path, text in ROWS)},
    "csv": {"a.csv": table([("path", "text"), *ROWS])},
    "csv without a heading": {"a.csv": table(ROWS)},
    "csv with semicolons": {"a.csv": table(ROWS, delimiter=";")},
    "csv with other names": {"a.csv": table([("Transcript", "File Name"), *(row[::-1] for row in ROWS), ("", "")])},
    "bare tsv": {"a.tsv": "".join(f"{path}\t{text}\n" for path, text in ROWS)},
    "quoted tsv": {"a.tsv": table([("path", "text"), *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL)},
    "old common voice": {"a.tsv": table(COMMON_VOICE, delimiter="\t")},
    "new common voice": {"a.tsv": "".join("\t".join(row) + "\n" for row in COMMON_VOICE)},
    "kaldi": {
        "wav.scp": "".join(f"{name} clips/{name}.WAV\n" for name in TEXTS),
        "text": "".join(f"{name}\t{TEXTS[name]}\n" for name in "cba"),
    },
    "librispeech": {"clips/1.trans.txt": "".join(f"{name} {text}\n" for name, text in TEXTS.items())},
}


@pytest.mark.parametrize("saving", ["clean", "windows", "gzip"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_utterances(folder, form, saving):
    files = {}
    for name, content in FORMS[form].items():
        if saving == "windows":
            stem, dot, suffix = name.partition(".")
            files[stem + dot + suffix.upper()] = "\ufeff" + content[:-1].replace("\n", "\r\n")
        else:
            files |= {f"{name}.gz": gzip.compress(content.encode())} if saving == "gzip" else {name: content}
    write(folder, files)
    source = folder if form in ("kaldi", "librispeech") else folder / next(iter(files))
    assert read_corpus(str(source)) == expected(folder)
    assert [item.path for item in read_corpus(str(source), need_text=False)] == [item.path for item in expected(folder)]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_odd_white_space_stays_within_its_transcript(folder, name, delimiter):
    write(folder, {name: f'clips/a.WAV{delimiter}a\rb\u2028c\nclips/b.WAV{delimiter}"d\te"\n'})
    assert [utterance.text for utterance in read_corpus(str(folder / name))] == ["a b c", "d e"]


def test_segments_are_cut_from_their_recordings(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "train").mkdir()
    kaldi = {"wav.scp": "r clips/a.WAV\n", "segments": "u r 0.1 0.3\nv r 0.5 -1\n", "text": "u one\nv two\n"}
    write(folder / "train", kaldi)
    write(folder, {"a.csv": "path,start,end,text\nclips/a.WAV,0.1,0.3,one\nclips/a.WAV,0.5,,two\n"})
    write(folder, {"b.csv": "path,offset,duration,text\nclips/a.WAV,0.1,0.2,one\nclips/a.WAV,0.5,,two\n"})
    for source in ("train", "a.csv", "b.csv"):
        found = [(str(item.path), item.offset, item.duration, item.text) for item in read_corpus(source)]
        assert found == [("clips/a.WAV", 0.1, 0.2, "one"), ("clips/a.WAV", 0.5, 0.5, "two")]


def test_common_voices_list_of_durations_is_used(folder):
    write(folder, FORMS["new common voice"] | {"clip_durations.tsv": "clip\tduration[ms]\nb.WAV\t990\n"})
    assert [utterance.duration for utterance in read_corpus(str(folder / "a.tsv"))] == [1, 0.99, 1]


def test_a_command_is_refused_by_name_and_not_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    write(folder, {"wav.scp": "a clips/a.WAV\nsw02001 touch ran |\n", "text": "a one\nsw02001 two\n"})
    with pytest.raises(InputError, match=r"wav.scp, line 2: sw02001 is a command, `touch ran \|`"):
        read_corpus(str(folder))
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "name,words\nx,y\n", "a.csv, line 1: expected a heading with one of the columns path"),
        ("a.csv", "path,words\nclips/a.WAV,y\n", "a.csv, line 1: .* columns text"),
        ("a.csv", 'clips/a.WAV,"one\ntwo"\nclips/b.WAV,one, two\n', "a.csv, line 3: expected 2 columns, not 3"),
        ("a.csv", 'clips/a.WAV,one\nclips/b.WAV,"two\nclips/c.WAV,three\n', "a.csv, line 2: .*quote"),
        ("a.tsv", "path\ttext\n\nclips/a.WAV\n", "a.tsv, line 3: the text is missing"),
        ("a.tsv", "path\ttext\nclips/z.WAV\tone\n", "a.tsv, line 2: no audio file at .*z.WAV"),
        ("a.tsv", b"path\ttext\nclips/a.WAV\tcaf\xe9\n", "a.tsv, line 2: not UTF-8"),
        ("a.jsonl", b'\n{"text": "caf\xe9"}\n', "a.jsonl, line 2: not UTF-8"),
        ("text", b"a one\nb caf\xe9\n", "text, line 2: not UTF-8"),
        ("text", "a one\nz two\n", "text, line 2: z is not in .*wav.scp"),
        ("text", "a one\nc two\n", "wav.scp, line 2: b is not in .*text"),
        ("text", "a one\na two\n", "text, line 2: a is already on line 1"),
        ("wav.scp", "a clips/a.WAV\nb z.wav\nc clips/a.WAV\n", "wav.scp, line 2: no audio file at .*z.wav"),
        ("segments", "a a 0 1\nb z 0 1\n", "segments, line 2: z is not in .*wav.scp"),
        ("segments", "a a 0.5 0.2\n", "segments, line 1: the end, 0.2 s, does not lie after"),
        ("segments", "a a 0,5 1\n", 'segments, line 1: "start" must be a number'),
        ("segments", "a a 1\n", "segments, line 1: expected an utterance, a recording"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_with_its_line(folder, name, content, message):
    write(folder, FORMS["kaldi"] | {name: content})
    with pytest.raises(InputError, match=message):
        read_corpus(str(folder / name if name.startswith("a.") else folder))


def test_librispeech_is_downloaded_on_request_once_and_whole(folder, monkeypatch):
    write(folder, FORMS["librispeech"])
    with tarfile.open(archive := folder / "served.tar.gz", "w:gz") as tar:
        tar.add(folder / "clips", "LibriSpeech/dev-clean/1/1")
    whole, requests = archive.read_bytes(), []

    def fetch(url, destination, hash_prefix):
        requests.append(url.rpartition("/")[2])
        shutil.copy(archive, destination)

    monkeypatch.setattr(librispeech, "download_url_to_file", fetch)
    subset = folder / "new" / "corpus" / "dev-clean"
    with pytest.raises(InputError, match=r"add data\.download=true"):
        SpeechData(val=str(subset))
    archive.write_bytes(whole[:-100])
    with pytest.raises(InputError, match="cannot download"):
        SpeechData(val=str(subset), download=True)
    archive.write_bytes(whole)
    for _ in range(2):
        data = SpeechData(val=str(subset), download=True)
        assert [utterance.text for utterance in data.utterances["val"]] == list(TEXTS.values())
    assert requests == ["dev-clean.tar.gz"] * 2
    assert [path for path in subset.parent.iterdir() if path.is_dir()] == [subset]
