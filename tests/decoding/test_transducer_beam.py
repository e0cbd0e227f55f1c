import itertools

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from seqtrain.decoding.transducer_beam import beam_search
from seqtrain.decoding.transducer_greedy import greedy_search
from seqtrain.ops.rnnt import reference
from tests.models.tiny import tiny_transducer

JOINTS = [{}, {"durations": [0, 1, 3], "sigma": 0.05}, {"durations": [1, 2]}, {"durations": [0, 2, 3]}]
every_joint = pytest.mark.parametrize("joint", JOINTS, ids=lambda joint: str(joint.get("durations")))
every_predictor = pytest.mark.parametrize("predictor", ["stateless", "lstm"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def random_case(frame_counts, device="cpu", **options):
    """A model whose predictor matters, and encoder outputs with NaN in the padding."""
    model = tiny_transducer(**options).to(device, torch.float64)
    model.joint.predictor_projection.weight *= 3
    model.joint.output.weight *= 3
    items = [2 * torch.randn(count, 16, dtype=torch.float64) for count in frame_counts]
    encoded = pad_sequence(items, batch_first=True, padding_value=torch.nan).to(device)
    return model, encoded, torch.tensor(frame_counts, device=device)


def joint_inputs(model, encoded, labels):
    targets = torch.tensor([[model.blank, *labels]], device=encoded.device)
    sizes = torch.tensor([[len(encoded)], [len(labels)]], device=encoded.device)
    return model.joint.encoder_projection(encoded[None]), model.predict(targets)[0], targets[:, 1:], *sizes


def log_likelihood_by_definition(model, encoded, labels):
    encoder, predictor, *rest = joint_inputs(model, encoded, labels)
    logits = torch.cat(model.joint(encoder[:, :, None], predictor[:, None]), dim=-1)
    return -reference.rnnt_costs(logits, *rest, durations=model.joint.durations, sigma=model.joint.sigma)[0]


@every_joint
@every_predictor
def test_a_beam_that_holds_everything_finds_every_transcript_and_its_likelihood(device, joint, predictor):
    model, encoded, frame_counts = random_case([5, 2], device, vocab_size=2, joint=joint, predictor=predictor)
    found = beam_search(model, encoded, frame_counts, beam_size=100, max_labels=3)
    for hypotheses, item, count in zip(found, encoded, frame_counts.tolist(), strict=True):
        transcripts = [labels for size in range(4) for labels in itertools.product(range(2), repeat=size)]
        scores = {labels: log_likelihood_by_definition(model, item[:count], labels).item() for labels in transcripts}
        possible = sorted((labels for labels in scores if scores[labels] > -torch.inf), key=scores.get, reverse=True)
        assert [tuple(hypothesis.labels) for hypothesis in hypotheses] == possible
        assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx([*map(scores.get, possible)], abs=1e-9)


@every_joint
@every_predictor
@pytest.mark.parametrize("beam_size", [1, 5])
def test_a_narrow_beam_underestimates_and_ignores_the_rest_of_the_batch(device, joint, predictor, beam_size):
    model, encoded, frame_counts = random_case([13, 2, 7, 12], device, joint=joint, predictor=predictor)
    model.joint.output.bias[model.blank] += 1
    found = beam_search(model, encoded, frame_counts, beam_size, max_symbols=2)
    assert any(hypotheses[0].labels for hypotheses in found)
    for hypotheses, item, count in zip(found, encoded, frame_counts, strict=True):
        labels, scores, _ = zip(*hypotheses, strict=True)
        assert 1 <= len(set(map(tuple, labels))) == len(labels) <= beam_size
        assert list(scores) == sorted(scores, reverse=True)
        for hypothesis in hypotheses:
            cost = model.joint.costs(*joint_inputs(model, item[:count], hypothesis.labels)).item()
            assert hypothesis.score <= -cost + 1e-9
        (alone,) = beam_search(model, item[None, :count], count[None], beam_size, max_symbols=2)
        assert alone == [(labels, pytest.approx(score, abs=1e-9), frames) for labels, score, frames in hypotheses]


@every_predictor
def test_a_beam_of_one_is_greedy_search_for_an_rnnt(predictor):
    model, encoded, frame_counts = random_case([13, 1, 7, 12], predictor=predictor)
    model.joint.output.bias[model.blank] += 2
    expected = [[emission[:2] for emission in path] for path in greedy_search(model, encoded, frame_counts)]
    assert any(expected)
    found = beam_search(model, encoded, frame_counts, 1)
    assert [list(zip(best.labels, best.frames, strict=True)) for (best,) in found] == expected


def test_a_model_that_never_emits_a_blank_still_ends():
    model, encoded, frame_counts = random_case([3])
    model.joint.output.bias[model.blank] = -100
    (hypotheses,) = beam_search(model, encoded, frame_counts, 3, max_symbols=2)
    assert [len(hypothesis.labels) for hypothesis in hypotheses] == [6, 6, 6]


def test_frames_that_no_durations_add_up_to_are_left_out():
    model, encoded, frame_counts = random_case([7, 1, 0], joint={"durations": [0, 2]})
    found = beam_search(model, encoded, frame_counts, 3)
    assert found == beam_search(model, encoded, torch.tensor([6, 0, 0]), 3)
    assert len(found[0]) == 3
    assert found[1:] == [[([], 0.0, [])], [([], 0.0, [])]]
    assert beam_search(model, encoded[:0], frame_counts[:0], 3) == []


@every_predictor
def test_search_runs_under_autocast(device, predictor):
    model, encoded, frame_counts = random_case([9, 4], device, predictor=predictor, joint={"durations": [0, 1, 2]})
    exact = beam_search(model, encoded, frame_counts, 16)
    with torch.autocast(device.type, torch.bfloat16):
        rounded = beam_search(model.float(), encoded.float(), frame_counts, 16)
    assert [best.score for best, *_ in rounded] == pytest.approx([best.score for best, *_ in exact], rel=0.01)
