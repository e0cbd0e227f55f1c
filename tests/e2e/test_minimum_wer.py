import csv
import json

import pytest


@pytest.fixture
def finetune(command, trained_run, tmp_path):
    settings = ["finetune=mwer", f"checkpoint={trained_run}", f"run_dir={tmp_path}/run", "data.test=null"]
    return lambda data, *more: command("train", *settings, f"data.train={data}", f"data.val={data}", *more)


def test_the_expected_errors_alone_teach_a_model_to_prefer_its_second_choice(
    command, finetune, trained_run, manifest, tmp_path, capsys
):
    command("predict", f"checkpoint={trained_run}", f"input={manifest}", "decoding.beam_size=4", "decoding.n_best=2")
    second_choices = [line.split("\t")[3] for line in capsys.readouterr().out.splitlines()[1::2]]
    entry = json.loads(manifest.read_text().splitlines()[0])
    (data := tmp_path / "second.jsonl").write_text(json.dumps(entry | {"text": second_choices[0]}))
    plain = ["data.speeds=[1]", "data.gain_db=0", "model.spec_augment=null", "finetune.freeze=[encoder]"]
    steps = ["trainer.max_steps=30", "trainer.log_every_n_steps=1", "optim.lr=2e-3", "optim.average_decay=0"]
    finetune(data, "finetune.mwer.likelihood_weight=0", "+decoding.beam_size=4", *plain, *steps)

    (log,) = (tmp_path / "run").rglob("metrics.csv")
    rows = [row for row in csv.DictReader(log.read_text().splitlines()) if row["train/loss"]]
    assert all(row["train/loss"] == row["train/expected_errors"] for row in rows)
    assert float(rows[-1]["train/loss"]) < float(rows[0]["train/loss"]) / 2
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["val/wer"] == 0
    capsys.readouterr()
    command("predict", f"checkpoint={tmp_path}/run", f"input={data}")
    assert capsys.readouterr().out.endswith(f"\t{second_choices[0]}\n")


def test_a_list_of_one_is_refused(finetune, manifest):
    with pytest.raises(SystemExit, match=r"finetune\.mwer settings: n_best must be at least 2"):
        finetune(manifest, "finetune.mwer.n_best=1")
