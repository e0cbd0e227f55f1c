import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from seqtrain.data.tokenizer import Tokenizer
from seqtrain.decoding.transducer_beam import beam_search
from seqtrain.training.minimum_wer import MinimumWer
from seqtrain.training.normalization import named_normalization
from tests.decoding.test_transducer_beam import log_likelihood_by_definition
from tests.models.tiny import random_audio, tiny_transducer
from tests.training.test_transcript_scores import edit_distance

TEXTS = ["a b a", "", "b"]


def setup(device, n_best=4, likelihood_weight=0.1, lengths=(2600, 300, 1500), **options):
    tokenizer = Tokenizer.train(["a b"], "word", 10)
    model = tiny_transducer(vocab_size=len(tokenizer), **options).to(device)
    model.joint.output.bias.data[model.blank] += 1
    labels = [torch.tensor(tokenizer.encode(text), dtype=torch.int64) for text in TEXTS]
    targets = pad_sequence(labels, batch_first=True).to(device), torch.tensor([*map(len, labels)], device=device)
    objective = MinimumWer(
        model, tokenizer, named_normalization("none"), n_best=n_best, likelihood_weight=likelihood_weight
    )
    return model, tokenizer, objective, (*random_audio(list(lengths), device), *targets)


def gradient(loss, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("likelihood_weight", [0.0, 0.1])
@pytest.mark.parametrize(("predictor", "durations"), [("stateless", None), ("lstm", [0, 1, 2]), ("lstm", [1, 2])])
def test_loss_and_gradient_are_those_of_the_definition(device, predictor, durations, likelihood_weight):
    options = {"predictor": predictor, "joint": {"durations": durations}}
    model, tokenizer, objective, batch = setup(device, likelihood_weight=likelihood_weight, **options)
    model.predictor.train()  # cuDNN has no backward pass otherwise
    encoded, frame_counts = model.encode(*batch[:2])
    beams = beam_search(model, encoded, frame_counts, 4, max_labels=16)
    assert (len(beams[1]) < 4) == (durations == [1, 2])  # one frame has room for no label, so that list is padded

    expected = 0
    for text, item, count, beam in zip(TEXTS, encoded, frame_counts, beams, strict=True):
        scores = torch.stack([log_likelihood_by_definition(model, item[:count], labels) for labels, *_ in beam])
        errors = [edit_distance(tuple(text.split()), tuple(tokenizer.decode(labels).split())) for labels, *_ in beam]
        reference = log_likelihood_by_definition(model, item[:count], tokenizer.encode(text))
        expected = expected + scores.softmax(0) @ scores.new_tensor(errors) - likelihood_weight * reference
    loss = objective(*batch)["loss"]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    actual, wanted = gradient(loss, model), gradient(expected, model)
    # cuDNN's convolutions and LSTMs run in TF32.
    assert (actual - wanted).norm() < (1e-4 if device.type == "cpu" else 2e-3) * wanted.norm()


@pytest.mark.slow
def test_an_utterance_without_a_path_does_no_harm_in_mixed_precision(device):
    model, _, objective, batch = setup(device, joint={"durations": [0, 2]}, predictor="lstm", lengths=(2560, 300, 1280))
    model.train()
    with torch.autocast(device.type, torch.bfloat16):
        costs = objective(*batch)
    assert model.predictor.training
    assert costs["expected_errors"] > 0
    assert gradient(costs["expected_errors"], model).isfinite().all()


@pytest.mark.parametrize("setting", [{"n_best": 1}, {"likelihood_weight": -1.0}])
def test_senseless_settings_are_refused(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} must be"):
        setup("cpu", **setting)
