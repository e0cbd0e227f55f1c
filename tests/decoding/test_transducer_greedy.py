import pytest
import torch

from seqtrain.decoding.transducer_greedy import Hypothesis, greedy_search
from tests.models.tiny import tiny_transducer


def frame_by_frame(model, encoded, max_symbols):
    """Greedy search for one utterance, as the papers write it."""
    hypothesis, frame, symbols = Hypothesis([], []), 0, 0
    while frame < len(encoded):
        predicted, _ = model.predict(torch.tensor([[model.blank, *hypothesis.labels]], device=encoded.device))
        tokens, durations = model.joint(model.joint.encoder_projection(encoded[frame]), predicted[0, -1])
        label = int(tokens.argmax())
        duration = model.joint.durations[durations.argmax()] if model.joint.durations else 0
        if label != model.blank:
            hypothesis.labels.append(label)
            hypothesis.frames.append(frame)
            symbols += 1
        if duration or label == model.blank or symbols == max_symbols:
            frame, symbols = frame + max(duration, 1), 0
    return hypothesis


@pytest.mark.parametrize("durations", [None, [0, 1, 3], [1, 2]])
@pytest.mark.parametrize("predictor", ["stateless", "lstm"])
@pytest.mark.parametrize(("blank_bias", "max_symbols"), [(0.0, 1), (0.2, 3), (0.7, 10)])
@torch.no_grad()
def test_matches_the_plain_algorithm(device, durations, predictor, blank_bias, max_symbols):
    model = tiny_transducer(predictor=predictor, joint={"durations": durations}).to(device, torch.float64)
    model.joint.output.bias.zero_()[model.blank] = blank_bias
    model.joint.predictor_projection.weight *= 3
    encoded = 2 * torch.randn(6, 17, 16, dtype=torch.float64).to(device)
    frame_counts = torch.tensor([17, 1, 9, 16, 2, 12], device=device)
    expected = [frame_by_frame(model, x[:count], max_symbols) for x, count in zip(encoded, frame_counts, strict=True)]
    assert any(hypothesis.labels for hypothesis in expected)
    assert greedy_search(model, encoded, frame_counts, max_symbols) == expected


@torch.no_grad()
def test_a_model_that_never_emits_a_blank_still_ends():
    model = tiny_transducer()
    model.joint.output.bias[model.blank] = -100
    (hypothesis,) = greedy_search(model, torch.randn(1, 3, 16), torch.tensor([3]), max_symbols=2)
    assert hypothesis.frames == [0, 0, 1, 1, 2, 2]
