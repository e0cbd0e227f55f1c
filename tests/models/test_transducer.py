import itertools

import pytest
import torch
import torchaudio
from torch.nn import functional as F

from tests.models.tiny import VOCAB_SIZE, random_audio, tiny_transducer


def random_batch(device, lengths=(4000, 2500, 900), target_lengths=(4, 2, 0)):
    generator = torch.Generator().manual_seed(1)
    targets = torch.randint(VOCAB_SIZE, (len(lengths), max(target_lengths)), generator=generator)
    return *random_audio(lengths, device), targets.to(device), torch.tensor(target_lengths, device=device)


def lattice_logits(model, audio, lengths, targets):
    """The logits as search sees them."""
    encoded, frame_counts = model.encode(audio, lengths)
    predicted, _ = model.predict(F.pad(targets, (1, 0), value=model.blank))
    return model.joint(model.joint.encoder_projection(encoded)[:, :, None], predicted[:, None])[0], frame_counts


@pytest.mark.parametrize("kind", ["stateless", "lstm"])
def test_the_predictor_gives_the_same_label_by_label(kind):
    model, labels = tiny_transducer(predictor=kind), torch.randint(VOCAB_SIZE + 1, (3, 6))
    state, steps = None, []
    for label in labels.split(1, dim=1):
        step, state = model.predict(label, state)
        steps.append(step)
    torch.testing.assert_close(torch.cat(steps, dim=1), model.predict(labels)[0])


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_trains_the_distribution_that_search_reads(activation):
    model = tiny_transducer(joint={"activation": activation, "dropout": 0.5})
    audio, lengths, targets, target_lengths = random_batch("cpu")
    logits, frame_counts = lattice_logits(model, audio, lengths, targets)
    logits = logits[:, : frame_counts.max()].contiguous()
    expected = torchaudio.functional.rnnt_loss(
        logits, targets.int(), frame_counts.int(), target_lengths.int(), reduction="sum"
    )
    torch.testing.assert_close(model(audio, lengths, targets, target_lengths)["loss"], expected)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    "options",
    [
        {"ctc_weight": 0.3, "fastemit_lambda": 0.01, "encoder": {"attention_window": 2}},
        {"predictor": "lstm", "encoder": {"conv_norm": "layer"}, "joint": {"durations": [0, 1, 2], "sigma": 0.05}},
    ],
    ids=["rnnt", "tdt"],
)
def test_every_parameter_gets_a_finite_gradient(device, options, autocast):
    model = tiny_transducer(**options).to(device).train()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss = model(*random_batch(device))["loss"]
    assert loss.dtype == torch.float32
    loss.backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.ndim > 1)


def test_a_batch_of_empty_transcripts_trains(device):
    model = tiny_transducer(ctc_weight=0.3).to(device).train()
    loss = model(*random_batch(device, target_lengths=(0, 0, 0)))["loss"]
    loss.backward()
    assert 0 < loss < torch.inf


def test_an_utterance_with_no_path_adds_nothing():
    model = tiny_transducer(joint={"durations": [1, 2]}, ctc_weight=0.3)
    batch = random_batch("cpu", lengths=(4000, 400), target_lengths=(3, 5))
    torch.testing.assert_close(model(*batch), model(*(tensor[:1] for tensor in batch)))


def test_alignment_is_the_best_of_all_paths(device):
    model = tiny_transducer().to(device)
    audio, lengths, targets, target_lengths = random_batch(device, lengths=(2000, 1300), target_lengths=(3, 2))
    aligned = model.align(audio, lengths, targets, target_lengths).tolist()
    logits, frame_counts = lattice_logits(model, audio, lengths, targets)
    log_probs = logits.log_softmax(dim=-1).tolist()

    def path_score(item, frames):
        labels = sum(log_probs[item][t][u][targets[item, u]] for u, t in enumerate(frames))
        blanks = sum(log_probs[item][t][sum(f <= t for f in frames)][-1] for t in range(frame_counts[item]))
        return labels + blanks

    for item, count in enumerate(target_lengths.tolist()):
        paths = itertools.combinations_with_replacement(range(frame_counts[item]), count)
        best = max(paths, key=lambda frames, item=item: path_score(item, frames))
        assert aligned[item] == [*best, *[-1] * (3 - count)]


@pytest.mark.cuda
def test_a_training_pass_never_waits_for_the_gpu():
    model, batch = tiny_transducer(ctc_weight=0.3).cuda().train(), random_batch("cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(*batch)["loss"]
        loss.backward()

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
