import gzip
import json

import pytest

from seqtrain.data.corpus import read_corpus


def test_a_table_trains_with_batches_of_empty_transcripts_and_evaluation_keeps_long_items(train, manifest, tmp_path):
    items = sorted(read_corpus(str(manifest)), key=lambda item: item.duration)
    rows = [f"{item.path},{item.offset},{item.duration},{item.text * (item is items[0])}\r\n" for item in items]
    table = tmp_path / "mes données, 2.CSV.gz"
    table.write_bytes(gzip.compress("".join(["path,offset,duration,text\r\n", *rows]).encode("utf-8-sig")))
    alone = ["data.batch_seconds=0.1", "trainer.max_steps=8", f"data.max_duration={items[4].duration}"]
    train(tmp_path / "run", f"data.train={table}", f"data.test={table}", *alone)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test/wer"] >= 0
    assert len((tmp_path / "run/test_transcripts.jsonl").read_text().splitlines()) == 8


def test_a_mistake_in_the_data_ends_the_command_with_a_message_before_training(train, tmp_path):
    (tmp_path / "wav.scp").write_text("talk sox talk.sph -t wav - |\n")
    with pytest.raises(SystemExit, match=r"^seqtrain: error: \S+wav.scp, line 1: talk is a command"):
        train(tmp_path / "run", f"data.test={tmp_path}")
    assert not list((tmp_path / "run").glob("checkpoints/*"))
