"""A transducer whose output is known, and audio for it: the level of each frame names a label, filler or a pause."""

import random

import numpy as np
import torch

from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.recognizer import Recognizer
from tests.models.tiny import SAMPLE_RATE, tiny_transducer

WORDS = ["one", "no", "a", "ten", "neat"]
TOKENIZER = Tokenizer.train([" ".join(WORDS)], "char", 0)
FRAME, FRAME_SECONDS = 320, 0.04
_FILLER, _LEVEL_STEP = 0.25, 1 / 64
_DEAF_FRAMES = 2


def dictate(count, seed=0, pause_chance=0.0, vocabulary=WORDS):
    """Samples, the words, and the second at which each word's first letter lies."""
    rng, levels, starts = random.Random(seed), [0.0] * 8, []
    words = rng.choices(vocabulary, k=count)
    for word in words:
        starts.append((len(levels) + 4) * FRAME_SECONDS)
        for label in TOKENIZER.encode(word):
            levels += [_FILLER, _FILLER + (label + 1) * _LEVEL_STEP, _FILLER]
        if rng.random() < pause_chance:
            levels += [0.0] * rng.randint(8, 60)
    samples = np.repeat([*levels, *[0.0] * 8], FRAME).astype(np.float32)
    samples[::2] *= -1
    return samples, words, starts


@torch.no_grad()
def dictation_recognizer(durations=None, device="cpu", **decoding):
    """Like a real model, it emits a label a frame early or late as the window falls, and mishears at a cut.

    `model.longest` is the most samples that it was given at once.
    """
    size = len(TOKENIZER)
    model = tiny_transducer(vocab_size=size, joint={"durations": durations, "activation": "relu"})
    joint = model.joint
    for parameter in (*joint.parameters(), *model.predictor.parameters()):
        parameter.zero_()
    model.predictor.embedding.weight[:size, :size] = torch.eye(size)
    joint.predictor_projection.weight[:size, 8 : 8 + size] = -torch.eye(size)  # the last label is not said again
    joint.encoder_projection.weight.copy_(torch.eye(16))
    joint.output.weight[:size, :size] = 30 * torch.eye(size)
    joint.output.bias[size] = 15
    if durations:
        joint.output.bias[size + 1 + durations.index(1)] = 15
    model.longest = 0

    def encode(audio, lengths, chunk_ms=None):
        model.longest = max(model.longest, audio.shape[1])
        counts = -(-lengths // FRAME)
        encoded = torch.zeros(len(audio), int(counts.max()), 16)
        for frames, row, count in zip(encoded, audio.cpu().numpy(), counts.tolist(), strict=True):
            codes = np.round((np.abs(row[1 : count * FRAME : FRAME]) - _FILLER) / _LEVEL_STEP).astype(int) - 1
            rng = random.Random(codes.tobytes())
            for frame in np.flatnonzero(codes >= 0):
                at_cut = (frame < _DEAF_FRAMES and row[1]) or frame >= count - _DEAF_FRAMES
                place = min(max(frame + rng.randint(-1, 1), 0), count - 1)
                frames[place, rng.randrange(1, size) if at_cut else codes[frame]] = 1
        return encoded.to(audio.device), counts

    model.encode = encode
    assert round(model.frame_seconds * SAMPLE_RATE) == FRAME
    return Recognizer(model.to(device), TOKENIZER, **decoding)
