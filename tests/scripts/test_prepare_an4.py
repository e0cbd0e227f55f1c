"""Runs the AN4 script against a miniature archive served on loopback."""

import functools
import http.server
import json
import shutil
import sys
import threading

import numpy as np
import pytest
import soundfile

from scripts import prepare_an4
from seqtrain.data.corpus import read_corpus

TRAIN = "<s> YES </s> (an251-fash-b)\n<s> ENTER FIVE </s> (an291-ffmm-b)\n<s> A B </s> (cen1-mdcs2-b)\n"
TEST = "ELEVEN TWENTY SEVEN (cen8-fcaw-b)\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    corpus = tmp_path / "source" / "an4"
    (corpus / "etc").mkdir(parents=True)
    for split, folder, transcription in (("train", "an4_clstk", TRAIN), ("test", "an4test_clstk", TEST)):
        (corpus / "etc" / f"an4_{split}.transcription").write_text(transcription)
        for line in transcription.splitlines():
            name = line.split("(")[1].rstrip(")")
            path = corpus / "wav" / folder / name.split("-")[1] / f"{name}.sph"
            path.parent.mkdir(parents=True)
            soundfile.write(path, np.full(8000, 0.25), 16000, format="NIST")
    served = tmp_path / "served"
    shutil.make_archive(served / "an4", "gztar", corpus.parent, "an4")
    (served / "cut.tar.gz").write_bytes((served / "an4.tar.gz").read_bytes()[:-200])

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def prepare(monkeypatch, folder, url):
    monkeypatch.setattr(sys, "argv", ["prepare_an4.py", str(folder), "--url", url])
    prepare_an4.main()


def test_writes_the_three_splits(server, tmp_path, monkeypatch):
    prepare(monkeypatch, tmp_path / "out", f"{server}/an4.tar.gz")
    splits = {split: read_corpus(str(tmp_path / "out" / f"{split}.jsonl")) for split in ("train", "dev", "test")}
    assert {split: [utterance.text for utterance in utterances] for split, utterances in splits.items()} == {
        "train": ["yes", "a b"],
        "dev": ["enter five"],
        "test": ["eleven twenty seven"],
    }
    np.testing.assert_array_equal(splits["test"][0].read(16000), np.full(8000, 0.25))


def test_does_not_download_twice(server, tmp_path, monkeypatch):
    prepare(monkeypatch, tmp_path / "out", f"{server}/an4.tar.gz")
    (tmp_path / "out" / "dev.jsonl").unlink()
    prepare(monkeypatch, tmp_path / "out", f"{server}/missing.tar.gz")
    assert (tmp_path / "out" / "dev.jsonl").exists()


@pytest.mark.parametrize("name", ["missing.tar.gz", "cut.tar.gz"])
def test_a_failed_download_leaves_nothing_behind(server, tmp_path, monkeypatch, name):
    with pytest.raises(SystemExit, match="Could not prepare AN4"):
        prepare(monkeypatch, tmp_path / "out", f"{server}/{name}")
    assert not list((tmp_path / "out").iterdir())


def test_dev_speakers_are_those_of_the_published_figure(test_data):
    lines = (test_data / "an4" / "dev.jsonl").read_text().splitlines()
    assert {json.loads(line)["speaker"] for line in lines} == prepare_an4.DEV_SPEAKERS
