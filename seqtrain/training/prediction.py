"""The `predict` command."""

from seqtrain.data.corpus import read_corpus
from seqtrain.training.loading import load
from seqtrain.training.settings import Settings, applying

# Only this many are sorted into batches at a time, so that a long list gives its first results early.
_WINDOW = 512


def predict(config: Settings) -> None:
    """Print each input's name, a tab and its transcript, in the order given."""
    utterances = read_corpus(config["input"], need_text=False)
    recognizer = load(config["checkpoint"], device=config["device"])
    with applying("batch_seconds"):
        batch_seconds = float(config["batch_seconds"])
    for start in range(0, len(utterances), _WINDOW):
        window = utterances[start : start + _WINDOW]
        for utterance, text in zip(window, recognizer.transcribe([*window], batch_seconds=batch_seconds), strict=True):
            print(f"{utterance.name}\t{text}", flush=True)
