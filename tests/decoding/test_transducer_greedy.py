import itertools
import random
import warnings

import pytest
import torch

from seqtrain.decoding.transducer_greedy import GreedySearch, greedy_search
from tests.models.tiny import tiny_transducer


@torch.no_grad()
def frame_by_frame(model, encoded, max_symbols=10):
    """Greedy search for one utterance, as the papers write it."""
    path, frame, symbols = [], 0, 0
    predicted, state = model.predict(torch.tensor([[model.blank]], device=encoded.device))
    while frame < len(encoded):
        tokens, durations = model.joint(model.joint.encoder_projection(encoded[frame]), predicted[0, 0])
        label = int(tokens.argmax())
        duration = model.joint.durations[durations.argmax()] if model.joint.durations else 0
        if label != model.blank:
            path.append((label, frame, duration, pytest.approx(float(tokens[:-1].softmax(0)[label]), rel=1e-5)))
            predicted, state = model.predict(torch.tensor([[label]], device=encoded.device), state)
            symbols += 1
        if duration or label == model.blank or symbols == max_symbols:
            frame, symbols = frame + max(duration, 1), 0
    return path


def plain_search(model, encoded, frame_counts, max_symbols=10):
    paths = [frame_by_frame(model, x[:count], max_symbols) for x, count in zip(encoded, frame_counts, strict=True)]
    assert any(paths)
    return paths


@torch.no_grad()
def talkative_model(device, durations=None, predictor="lstm", blank_bias=0.7):
    model = tiny_transducer(predictor=predictor, joint={"durations": durations}).to(device, torch.float64)
    model.joint.output.bias.zero_()[model.blank] = blank_bias
    model.joint.predictor_projection.weight *= 3
    return model


def random_frames(counts, device):
    """With NaN in the padding."""
    encoded = 2 * torch.randn(len(counts), max(counts), 16, dtype=torch.float64)
    for row, count in zip(encoded, counts, strict=True):
        row[count:] = torch.nan
    return encoded.to(device), torch.tensor(counts, device=device)


@pytest.mark.parametrize("durations", [None, [0, 1, 3], [1, 2], [0, 1, 9]])
@pytest.mark.parametrize("predictor", ["stateless", "lstm"])
@pytest.mark.parametrize(("blank_bias", "max_symbols"), [(0.0, 1), (0.2, 3), (0.7, 10)])
def test_matches_the_plain_algorithm(device, durations, predictor, blank_bias, max_symbols):
    model = talkative_model(device, durations, predictor, blank_bias)
    encoded, frame_counts = random_frames([27, 1, 9, 0, 16, 2, 12], device)
    expected = plain_search(model, encoded, frame_counts, max_symbols)
    for copies, size in [(1, 7), (1, 1), (2, 10), (5, 35)]:  # the window of frames narrows as the batch grows
        batch = encoded.repeat(copies, 1, 1)[:size], frame_counts.repeat(copies)[:size]
        assert greedy_search(model, *batch, max_symbols) == (expected * copies)[:size]


@pytest.mark.parametrize("durations", [None, [0, 1, 2, 7]])
@pytest.mark.parametrize("predictor", ["stateless", "lstm"])
def test_blocks_of_any_size_give_the_result_of_one_pass(device, durations, predictor):
    model, rng = talkative_model(device, durations, predictor, 0.4), random.Random(0)
    encoded, frame_counts = random_frames([40, 40, 40], device)
    cuts = [[0, *sorted(rng.choices(range(41), k=15)), 40] for _ in encoded]
    search, paths = GreedySearch(model), [[], [], []]
    assert search.feed(encoded[:, :0]) == paths
    for spans in zip(*map(itertools.pairwise, cuts), strict=True):
        blocks = [item[start:stop] for item, (start, stop) in zip(encoded, spans, strict=True)]
        padded = torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True)
        for path, more in zip(paths, search.feed(padded, torch.tensor(list(map(len, blocks)))), strict=True):
            path += more
        greedy_search(model, encoded[:, :2], frame_counts.clamp(max=2))  # another search in between
    assert paths == plain_search(model, encoded, frame_counts)
    with pytest.raises(ValueError, match="began with 3 items"):
        search.feed(encoded[:1])


@torch.no_grad()
def test_a_model_that_never_emits_a_blank_still_ends():
    model = tiny_transducer()
    model.joint.output.bias[model.blank] = -100
    (path,) = greedy_search(model, torch.randn(1, 3, 16), torch.tensor([3]), max_symbols=2)
    assert [emission.frame for emission in path] == [0, 0, 1, 1, 2, 2]


@torch.no_grad()
def test_a_search_follows_weights_that_are_changed_or_replaced(device):
    model = talkative_model(device)
    batch = random_frames([20, 9, 14], device)
    before = greedy_search(model, *batch)
    model.joint.output.weight.neg_()
    assert greedy_search(model, *batch) == plain_search(model, *batch) != before
    model.joint.output.weight.data = -model.joint.output.weight
    assert greedy_search(model, *batch) == before


def test_a_small_batch_then_one_of_many_frames(device):
    model = talkative_model(device, [0, 1, 3])
    encoded, frame_counts = random_frames([30, 12], device)
    expected = greedy_search(model, encoded, frame_counts)
    padded = torch.nn.functional.pad(encoded, (0, 0, 0, 20_000))
    assert [[step[:3] for step in path] for path in greedy_search(model, padded, frame_counts)] == [
        [step[:3] for step in path] for path in expected
    ]


@pytest.mark.parametrize("durations", [None, [0, 1, 3]])
def test_autocast_changes_nothing_and_16_bit_weights_work(device, durations):
    model = talkative_model(device, durations).float()
    encoded, frame_counts = random_frames([20, 9, 14], device)
    with torch.autocast(device.type, torch.bfloat16):
        paths = greedy_search(model, encoded.bfloat16(), frame_counts)
    assert paths == greedy_search(model, encoded.bfloat16(), frame_counts)
    assert any(greedy_search(model.bfloat16(), encoded, frame_counts))


@pytest.mark.cuda
@pytest.mark.parametrize("durations", [None, [0, 1, 3]])
def test_the_host_waits_only_once_in_several_steps(durations):
    model = talkative_model("cuda", durations, blank_bias=-100)
    batch = random_frames([800] * 3, "cuda")
    greedy_search(model, *batch, max_symbols=1)  # captures the graph
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            paths = greedy_search(model, *batch, max_symbols=1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits, steps = sum("called a synchronizing" in str(item.message) for item in caught), max(map(len, paths))
    assert 0 < waits <= steps / 8 + 5 < steps / 4
