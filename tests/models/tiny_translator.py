"""A translator small enough for property tests, and sentences for it."""

import functools
import random

import torch

from seqtrain.data.labels import LabelRows
from seqtrain.data.tokenizer import Tokenizer
from seqtrain.models.translator import MonotonicTransformer

WORDS = ["a", "ab", "abc", "ba", "cab", "cc", "bacab,", "c."]
POLICIES = {
    "offline": {"kind": "offline"},
    "wait_k": {"kind": "wait_k", "k": 3},
    "wait_k_pieces": {"kind": "wait_k", "k": 2, "unit": "piece", "stride": 2},
    "hard": {"kind": "hard", "heads": None},
    "lookback": {"kind": "lookback", "heads": 2},
    "shared": {"kind": "lookback", "heads": 1, "shared": True, "stride": 2},
    "chunkwise": {"kind": "chunkwise", "chunk_size": 3, "heads": 1, "unit": "piece"},
}


@functools.cache
def tiny_tokenizer():
    return Tokenizer.train(WORDS, "bpe", 14, mark_word_ends=True)


def tiny_translator(policy, **options):
    """Seeded, in float64 and in evaluation mode."""
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer()
    sizes = {"dim": 16, "heads": 4, "feed_forward_dim": 24, "encoder_layers": 2, "decoder_layers": 2}
    model = MonotonicTransformer(len(tokenizer), **sizes, policy={"energy_bias": 0.0} | policy, **options)
    model.ends_word[:-1] = torch.tensor(tokenizer.ends_word)
    return model.double().eval()


@functools.cache
def _copying_weights(policy_name):
    model = tiny_translator(POLICIES[policy_name], dropout=0.0, latency={"mean_weight": 0.03}).float().train()
    optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)
    for step in range(60):
        labels, lengths = labels_of(random_sentences(16, seed=100 + step, longest=6))
        optimizer.zero_grad()
        model(labels, labels, lengths)["loss"].backward()
        optimizer.step()
    return model.state_dict()


def copying_translator(policy_name, **policy):
    """Has begun to learn to copy its source. An untrained model repeats one piece whatever it reads."""
    model = tiny_translator(POLICIES[policy_name] | policy)
    model.load_state_dict(_copying_weights(policy_name))
    return model


def random_sentences(count, seed=0, longest=9):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for _ in range(count)]


def labels_of(sentences, device="cpu"):
    """Padded labels, and their lengths."""
    rows = LabelRows(tiny_tokenizer(), sentences)
    return rows.padded(list(range(len(sentences)))).to(device), torch.from_numpy(rows.lengths).to(device)
