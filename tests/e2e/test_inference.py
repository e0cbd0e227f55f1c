import json
import os
import shutil
import subprocess
import sys

import pytest
import soundfile

import seqtrain
from seqtrain.data.corpus import read_corpus


@pytest.fixture(scope="module")
def utterances(manifest):
    return read_corpus(str(manifest))


def test_evaluate_counts_word_errors(command, trained_run, manifest, tmp_path, capsys):
    entries = [json.loads(line) for line in manifest.read_text().splitlines()]
    spoken = [entry["text"] for entry in entries]
    entries[0]["text"] += " unheard words"
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, entries)))
    command("evaluate", f"checkpoint={trained_run}", f"data.test={tmp_path}/m.jsonl", f"run_dir={tmp_path}")

    expected = 2 / sum(len(entry["text"].split()) for entry in entries)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test/wer"] == metrics["test/wer_deletions"] == pytest.approx(expected)
    assert metrics["test/cer"] == pytest.approx(len(" unheard words") / sum(len(entry["text"]) for entry in entries))
    printed = capsys.readouterr()
    assert printed.out.startswith(f"test/wer {expected:.4f}\n")
    assert "normalization=none" in printed.err
    totals, *alignments = (tmp_path / "test_alignments.txt").read_text().split("\n\n")
    assert totals.startswith("normalization=none")
    assert len(alignments) == len(entries)
    assert f"ref: {spoken[0]} unheard words\nhyp: {spoken[0]} ******* *****\n" in alignments[0]
    lines = (tmp_path / "test_transcripts.jsonl").read_text().splitlines()
    assert [json.loads(line)["pred_text"] for line in lines] == spoken


def test_evaluate_normalizes_on_request(command, trained_run, manifest, tmp_path):
    def score(name, rewrite, normalization):
        entries = map(json.loads, manifest.read_text().splitlines())
        path = tmp_path / f"{name}.jsonl"
        path.write_text("\n".join(json.dumps(entry | {"text": rewrite(entry["text"])}) for entry in entries))
        settings = [f"data.test={path}", f"run_dir={tmp_path / name}", f"normalization={normalization}"]
        command("evaluate", f"checkpoint={trained_run}", "data.workers=0", *settings)
        return json.loads((tmp_path / name / "metrics.json").read_text())["test/wer"]

    assert score("strict", str.upper, "null") == 1
    assert score("lenient", lambda text: f"{text.title()}!", "lower_no_punctuation") == 0
    with pytest.raises(SystemExit, match="no word of the transcripts is left"):
        score("wordless", lambda text: "...", "lower_no_punctuation")
    with pytest.raises(SystemExit, match="normalization must be one of none, lower"):
        score("unknown", str, "whisper")


def test_evaluate_leaves_a_training_run_as_it_is(command, trained_run, manifest, tmp_path):
    run_dir = shutil.copytree(trained_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    for number in (1, 2):
        command("evaluate", f"checkpoint={run_dir}", f"data.test={manifest}", f"run_dir={run_dir}", "data.workers=0")
        assert (run_dir / f"evaluate-{number}" / "metrics.json").exists()
    assert {path: path.read_bytes() for path in before} == before


def test_predict_takes_files_and_folders_with_awkward_names(command, trained_run, utterances, tmp_path, capsys):
    paths = [tmp_path / "a, (é) 1.wav", tmp_path / "b.flac"]
    for path, utterance in zip(paths, utterances, strict=False):
        soundfile.write(path, utterance.read(8000), 8000)
    lines = [f"{path}\t{utterance.text}" for path, utterance in zip(paths, utterances, strict=False)]
    for source, expected in ((paths[0], lines[:1]), (tmp_path, lines)):
        command("predict", f"checkpoint={trained_run}", f"input={source}")
        assert capsys.readouterr().out.splitlines() == expected


def test_predict_and_evaluate_give_the_same_n_best_lists(command, trained_run, manifest, utterances, tmp_path, capsys):
    search = [f"checkpoint={trained_run}", "decoding.beam_size=4"]
    command("predict", *search, f"input={manifest}")
    assert capsys.readouterr().out.splitlines() == [f"{item.name}\t{item.text}" for item in utterances]
    command("predict", *search, "decoding.n_best=2", f"input={manifest}")
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [row[:2] for row in rows] == [[item.name, rank] for item in utterances for rank in "12"]

    entries = [json.loads(line) for line in manifest.read_text().splitlines()]
    runners_up = [entry | {"text": row[3]} for entry, row in zip(entries, rows[1::2], strict=True)]
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, runners_up)))
    command(
        "evaluate",
        *search,
        "decoding.n_best=2",
        f"data.test={tmp_path}/m.jsonl",
        f"run_dir={tmp_path}",
        "data.workers=0",
    )
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test/oracle_wer"] == 0 < metrics["test/wer"]
    lines = (tmp_path / "test_transcripts.jsonl").read_text().splitlines()
    written = [transcript for line in lines for transcript in json.loads(line)["n_best"]]
    assert written == [{"text": text, "score": pytest.approx(float(score), abs=1e-3)} for *_, score, text in rows]


@pytest.mark.slow
def test_predict_needs_only_the_checkpoint_and_no_compiler(trained_run, manifest, utterances, tmp_path):
    shutil.copy(trained_run / "checkpoints" / "best.ckpt", tmp_path / "model.ckpt")
    environment = os.environ | {"PATH": "", "CXX": "/nonexistent", "SEQTRAIN_CACHE_DIR": str(tmp_path / "cache")}
    arguments = [sys.executable, "-m", "seqtrain", "predict", f"checkpoint={tmp_path}/model.ckpt", f"input={manifest}"]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"{item.name}\t{item.text}" for item in utterances], result.stderr
    assert not (tmp_path / "cache").exists()


def test_load_transcribes_and_aligns(trained_run, utterances, device):
    recognizer = seqtrain.load(trained_run, device=device)
    assert recognizer.transcribe(utterances) == [utterance.text for utterance in utterances]
    longest = max(utterances, key=lambda utterance: utterance.duration)
    words = recognizer.align(longest, longest.text)
    assert [word.text for word in words] == longest.text.split()
    assert all(longest.offset <= word.start < longest.offset + longest.duration for word in words)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("checkpoint=nowhere", "no such checkpoint"),
        ("input=nowhere.wav", "no such file"),
        (f"input={__file__}", "cannot read the audio"),
        ("decoding.beam_size=0", "beam_size must lie between 1 and"),
        ("decoding.n_best=3", "set decoding.beam_size to 3 or more"),
        ("decoding.n_best=all", "n_best must be a whole number"),
        ("device=abacus", "device settings"),
    ],
)
def test_predict_names_the_mistake(command, trained_run, manifest, override, message):
    with pytest.raises(SystemExit, match=message):
        command("predict", f"checkpoint={trained_run}", f"input={manifest}", override)
