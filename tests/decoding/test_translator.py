import itertools

import pytest
import torch

from seqtrain.data.errors import InputError
from seqtrain.decoding import translation_search
from seqtrain.decoding.translator import Translator
from tests.models.tiny_translator import POLICIES, copying_translator, labels_of, random_sentences, tiny_tokenizer


def translator_for(policy, device="cpu", **decoding):
    return Translator(copying_translator(policy).to(device), tiny_tokenizer(), **decoding)


@pytest.fixture(params=POLICIES)
def translator(request):
    return translator_for(request.param)


def streamed(stream, sentence):
    """The text, and each word's delay."""
    words = sentence.split()
    timed = [(word, read) for read, new in enumerate(words, start=1) for word in stream.feed(new)]
    timed += [(word, len(words)) for word in stream.finish()]
    return " ".join(word for word, _ in timed), [read for _, read in timed]


@pytest.mark.parametrize("policy", POLICIES)
def test_batched_equals_one_by_one_and_streamed(device, policy):
    translator, sentences = translator_for(policy, device), [*random_sentences(6), "", "a", "☃ ab☃"]
    batched, stream = translator.trace(sentences), translator.stream()
    assert len({translation.text for translation in batched}) > 3
    assert batched == [translator.trace([sentence])[0] for sentence in sentences]
    assert batched == [streamed(stream, sentence) for sentence in sentences]


def test_what_was_written_does_not_depend_on_unread_source(translator):
    starts, endings = random_sentences(8, seed=2, longest=8), random_sentences(3, seed=3)
    compared = 0
    for start in starts:
        read = len(start.split())
        results = translator.trace([f"{start} {ending}" for ending in endings])
        early = [
            [pair for pair in zip(text.split(), delays, strict=True) if pair[1] <= read] for text, delays in results
        ]
        assert early == [early[0]] * len(endings)
        compared += len(early[0])
    assert (compared > 0) == (translator.model.policy.kind != "offline")


def test_words_may_arrive_several_at_a_time(translator):
    stream, words = translator.stream(), random_sentences(1, seed=5)[0].split()
    written = [
        *stream.feed(" ".join(words[:3])),
        *stream.feed(" "),
        *stream.feed(" ".join(words[3:])),
        *stream.finish(),
    ]
    assert " ".join(written) == translator.translate(" ".join(words))


def test_an_empty_line_gives_an_empty_line(translator):
    assert translator.translate(["", " \t"]) == ["", ""]
    assert translator.translate([]) == translator.stream().finish() == []


def test_a_source_shorter_than_k_is_translated_as_if_offline():
    waiting, offline = (
        Translator(copying_translator("offline", **policy), tiny_tokenizer())
        for policy in ({"kind": "wait_k", "k": 5}, {})
    )
    assert streamed(waiting.stream(), "ab cc") == offline.trace(["ab cc"])[0]
    assert set(offline.trace(["ab cc"])[0].delays) == {2}


def test_a_translation_never_ends_before_its_source(monkeypatch):
    translator = Translator(copying_translator("wait_k", k=1), tiny_tokenizer())
    model, step = translator.model, translator.model.step
    word = model.ends_word.tolist().index(True)

    def eager_to_end(source, written, threshold):
        logits, written = step(source, written, threshold)
        sees_all = source.labels[0, written.reach.clamp(max=source.labels.shape[1] - 1)] == model.end
        logits[:, word if sees_all and written.labels.shape[1] < 3 else model.end] = 1e9
        return logits, written

    monkeypatch.setattr(model, "step", eager_to_end)
    assert translator.trace(["a ab cc ba"])[0].delays == [4, 4]


def test_a_higher_threshold_reads_further():
    sentences = random_sentences(8)
    traces = [translator_for("lookback", threshold=value).trace(sentences) for value in (0.1, 0.5, 0.9)]
    low, middle, high = (sum(delays[0] for _, delays in trace if delays) for trace in traces)
    assert low < middle < high


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_a_wide_enough_beam_finds_the_best_of_all_outputs(device, monkeypatch, length_penalty):
    allowed = translation_search._allowed
    monkeypatch.setattr(translation_search, "_allowed", lambda s, length, reach: allowed(s, length + 10, 0 * reach))
    model, (source, _) = copying_translator("offline").to(device), labels_of(random_sentences(3), device)
    outputs = [list(row) for size in range(3) for row in itertools.product(range(1, model.end), repeat=size)]
    target = source.new_tensor([row + [model.end] * (3 - len(row)) for row in outputs])
    lengths = source.new_tensor([len(row) + 1 for row in outputs])
    with torch.no_grad():
        found = translation_search.beam_search(model, model.read(source), len(outputs), length_penalty)
    for row, pieces in zip(source, found, strict=True):
        logits = model.force(row.expand(len(target), -1), target)[0][..., : model.end + 1]
        scores = logits.log_softmax(-1).gather(-1, target[..., None])[..., 0].cumsum(1).gather(1, lengths[:, None] - 1)
        assert [piece.label for piece in pieces] == outputs[(scores[:, 0] / lengths**length_penalty).argmax()]


def test_beam_search_is_the_same_in_a_batch_alone_and_streamed():
    translator, sentences = translator_for("offline", beam_size=3), random_sentences(4)
    batched = translator.translate(sentences)
    assert batched == [translator.translate(sentence) for sentence in sentences]
    assert batched == [streamed(translator.stream(), sentence)[0] for sentence in sentences]


@pytest.mark.parametrize(("options", "message"), [({"beam_size": 2}, "offline model"), ({"threshold": 1}, "between")])
def test_a_wrong_option_is_explained(options, message):
    with pytest.raises(InputError, match=message):
        translator_for("lookback", **options)
