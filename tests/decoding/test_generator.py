from collections import Counter

import pytest
import torch

from seqtrain.data.errors import InputError
from seqtrain.data.lossless_tokenizer import LosslessTokenizer
from seqtrain.decoding.generator import Generator
from seqtrain.decoding.sampling import Sampling
from tests.models.tiny_language_model import VARIANTS, tiny_language_model


def ascii_generator(device="cpu", **options):
    """Its model writes neither the boundary nor a part of a character."""
    model = tiny_language_model(**options).to(device)
    model.register_forward_hook(lambda _, __, logits: logits[..., :128])
    return Generator(model, LosslessTokenizer())


def scripted_generator(labels):
    model, script = tiny_language_model(), iter(labels)
    model.register_forward_hook(lambda *_: torch.eye(257)[next(script)].log()[None, None])
    return Generator(model, LosslessTokenizer())


@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("prompt", ["", "To be"])
def test_cached_generation_equals_full_forward_passes(options, prompt, device):
    generator, sampling = ascii_generator(device, **options), Sampling(seed=3, temperature=0.5)
    labels, random = [256, *prompt.encode()], sampling.new_generator()
    for _ in range(25):
        labels.append(sampling.draw(generator.model(torch.tensor([labels], device=device))[0, -1].detach(), random))
    assert prompt + generator.generate(prompt, max_tokens=25, seed=3, temperature=0.5) == bytes(labels[1:]).decode()


@pytest.mark.parametrize("context", [1, 2, 9])
def test_past_the_context_the_model_sees_at_least_its_last_half(context):
    generator, windows = ascii_generator(context=context), []
    generator.model.register_forward_pre_hook(lambda _, arguments: windows.append(arguments[0][0].tolist()))
    prompt = "longer than any of the contexts"
    text = (prompt + generator.generate(prompt, max_tokens=30, seed=0)).encode()
    assert len(windows) == 30
    for stop, window in enumerate(windows, start=len(prompt)):
        assert max(1, context // 2) <= len(window) <= context
        assert text[:stop].endswith(bytes(window))


def test_a_seed_repeats_a_text_and_no_seed_does_not():
    generator = ascii_generator()
    texts = [generator.generate(max_tokens=20, seed=seed) for seed in (0, 0, 1, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_generating_leaves_autograd_on():
    stream = ascii_generator().stream()
    next(stream)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("prompt", "labels", "expected"),
    [
        ("", "aé日".encode(), ["a", "é", "日"]),
        ("", "a日".encode()[:-1], ["a"]),
        ("", b"\xffa", ["\ufffd", "a"]),
        ("a日".encode()[:-1], "日b".encode()[-2:], ["日", "b"]),
        ("", [97, 256, 98], ["a"]),
    ],
    ids=["whole", "cut off", "invalid", "completes the prompt", "ends the document"],
)
def test_the_stream_gives_whole_characters(prompt, labels, expected):
    assert list(scripted_generator(labels).stream(prompt, max_tokens=len(labels))) == expected


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [2, 4, 1, 3]),
        ({"temperature": 0.5}, [4, 16, 1, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 3}, [2, 4, 0, 3]),
        ({"top_k": 99}, [2, 4, 1, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_labels_are_drawn_as_often_as_they_should_be(options, weights):
    sampling, logits = Sampling(**options, seed=0), torch.tensor([0.2, 0.4, 0.1, 0.3]).log()
    random = sampling.new_generator()
    counts = Counter(sampling.draw(logits, random) for _ in range(2000))
    assert set(counts) == {label for label, weight in enumerate(weights) if weight}
    assert [counts[label] / 2000 for label in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.04)


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_k": 1.5}, {"top_p": 0}, {"max_tokens": -1}, {"seed": "a"}], ids=str
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(InputError, match=f"decoding.{next(iter(options))}"):
        ascii_generator().stream(**options)


def test_a_final_space_begins_the_first_piece():
    tokenizer = LosslessTokenizer.train([b"the cat sat on the mat"] * 9, "bpe", vocab_size=300)
    model, windows = tiny_language_model(), []
    model.forward = lambda window, _: windows.append(window[0].tolist()) or scores[None, None]
    scores = torch.zeros(len(tokenizer) + 1)
    scores[ord("x")], scores[tokenizer.encode(" cat").item()] = 2, 1
    assert Generator(model, tokenizer).generate("the ", temperature=0, max_tokens=2) == "catx"
    assert windows[1][1:] == tokenizer.encode("the cat").tolist()


def test_an_unknown_setting_lists_the_known_ones():
    with pytest.raises(InputError, match=r"no setting decoding\.max_new_tokens, only max_tokens, temperature"):
        ascii_generator().generate(max_new_tokens=3)
