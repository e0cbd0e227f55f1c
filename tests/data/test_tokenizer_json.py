import json
import random

import pytest

from seqtrain.data.tokenizer import Tokenizer
from seqtrain.data.tokenizer_json import from_tokenizer_json, to_tokenizer_json


@pytest.mark.parametrize("kind", ["bpe", "unigram", "word", "char"])
def test_tokenizers_and_the_way_back_give_the_same_labels(kind):
    tokenizers = pytest.importorskip("tokenizers")
    rng = random.Random(0)
    words = ["".join(rng.sample("abcdeéßя'", rng.randint(1, 6))) for _ in range(60)]
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 8))) for _ in range(300)]
    ours = Tokenizer.train(texts, kind, 80)
    description = json.dumps(to_tokenizer_json(ours, "<blank>"))
    theirs, back = tokenizers.Tokenizer.from_str(description), from_tokenizer_json(json.loads(description), len(ours))

    assert theirs.token_to_id("<blank>") == len(ours) == len(back)
    for text in texts:
        labels = ours.encode(text)
        assert theirs.encode(text).ids == back.encode(text) == labels
        assert theirs.decode(labels) == back.decode(labels) == text
