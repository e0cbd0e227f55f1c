import shutil
import sys
from pathlib import Path

import pytest

import seqtrain.data
from scripts import make_demo_corpus
from seqtrain.data.corpus import read_corpus

SPLITS = ("train", "val", "test")


def test_the_bundled_corpus_is_small_and_its_splits_share_no_voice():
    folder = Path(seqtrain.data.__file__).parent / "demo"
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 2_000_000
    train, val, test = (
        {make_demo_corpus.family(utterance.path.stem) for utterance in read_corpus(f"demo:{split}")} for split in SPLITS
    )
    assert len(train | val | test) == len(train) + len(val) + len(test)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_makes_a_readable_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["make", str(tmp_path), "--train-utterances=1", "--held-out-utterances=2"])
    make_demo_corpus.main()
    for utterance in read_corpus([str(tmp_path / f"{split}.jsonl") for split in SPLITS]):
        samples = utterance.read(8000)
        assert len(samples) == round(utterance.duration * 8000)
        assert abs(samples).max() > 0.05
        assert set(utterance.text.split()) <= set(make_demo_corpus.DIGITS)
