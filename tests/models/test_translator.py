import pytest
import torch
from torch.nn import functional as F

from seqtrain.models.cross_entropy import cross_entropies
from seqtrain.models.translator.losses import Latency
from seqtrain.models.translator.policy import Policy
from tests.models.tiny_translator import POLICIES, labels_of, random_sentences, tiny_translator

EVERY_POLICY = pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)


def pair(device="cpu", count=5):
    return labels_of(random_sentences(count), device)[0], *labels_of(random_sentences(count, seed=1), device)


@EVERY_POLICY
def test_cached_steps_give_what_the_parallel_pass_does(device, policy):
    model, (source, target, _) = tiny_translator(policy).to(device), pair(device)
    expected, _ = model.force(source, target)
    encoded = None
    for part in source.tensor_split([1, 4, 5], dim=1):
        encoded = model.read(part, encoded)
    written = model.start(len(source))
    for position, labels in enumerate(target.T):
        logits, written = model.step(encoded, written)
        torch.testing.assert_close(logits, expected[:, position, : model.end + 1], rtol=1e-9, atol=1e-9)
        written = written.followed_by(labels)


@EVERY_POLICY
def test_a_batch_costs_what_its_sentences_do(policy):
    model = tiny_translator(policy, latency={"dal_weight": 0.1, "mean_weight": 0.2, "variance_weight": 0.3})
    sources, targets = random_sentences(5), random_sentences(5, seed=1)
    alone = [model(labels_of([s])[0], *labels_of([t])) for s, t in zip(sources, targets, strict=True)]
    for name, cost in model(*pair()).items():
        assert cost.item() == pytest.approx(sum(costs[name].item() for costs in alone), rel=1e-6)


@EVERY_POLICY
@pytest.mark.parametrize("autocast", [False, True])
def test_every_weight_learns(device, policy, autocast):
    model = tiny_translator(policy | {"noise": 1.0, "temperature": 0.5}, consistency_weight=1.0)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss = model.float().train().to(device)(*pair(device))["loss"]
    loss.backward()
    assert loss.dtype == torch.float32
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any() or (policy["kind"] == "hard" and "cross_attention.query" in name), name


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"k": 2}, [2, 2, 3, 4, 5, 5]),
        ({"k": 1, "stride": 2}, [2, 2, 2, 4, 4, 5]),
        ({"k": 9}, [5] * 6),
        ({"k": 2, "unit": "piece"}, [2, 3, 4, 5, 6, 7]),
    ],
)
def test_wait_k_reads_k_units_ahead(options, expected):
    model = tiny_translator({"kind": "wait_k"} | options)
    last, inner = (model.ends_word.tolist().index(flag, 1) for flag in (True, False))
    source = torch.tensor([[last, inner, last, last, inner, last, last, model.end]])
    target = torch.tensor([[inner, last, last, last, last, model.end]])
    assert model.force(source, target)[1].flatten().tolist() == expected


def test_training_attends_along_paths_whose_mean_is_the_expectation():
    torch.manual_seed(0)
    energy = torch.randn(1, 1, 3, 6).index_fill(-1, torch.tensor(5), torch.inf).expand(20000, 1, 3, 6)
    drawn, expected = Policy(4, 1, 1).alignment(energy)
    torch.testing.assert_close(drawn, drawn.round())
    torch.testing.assert_close(drawn.mean(0), expected[0], rtol=0, atol=0.015)
    assert torch.equal(Policy(4, 1, 1, sample=False).alignment(energy)[0], expected)


def test_noise_and_temperature_shape_the_probabilities():
    torch.manual_seed(0)
    energy = torch.ones(20000, 1, 1, 1)
    first_stop = Policy(4, 1, 1, noise=3.0, temperature=4.0).alignment(energy)[1].logit()
    assert (first_stop.mean().item(), first_stop.std().item()) == pytest.approx((0.25, 0.75), abs=0.02)


def test_the_policy_learns_nothing_while_it_warms_up():
    model = tiny_translator({"warmup_share": 0.3}, latency={"mean_weight": 1.0}).train()
    for share, learns in ((0.29, False), (0.3, True)):
        model.policy.set_training_progress(share)
        gradients = torch.autograd.grad(model(*pair())["loss"], list(model.policy.parameters()))
        assert all(bool(gradient.any()) == learns for gradient in gradients)


def test_latency_costs_follow_their_definitions():
    # Four source words and four target words, the third of two pieces; then the end label.
    delays = torch.tensor([[[1.0, 4, 4, 4, 4, 4], [1, 2, 2, 2, 4, 4]]])
    ends = torch.tensor([[True, True, False, True, True, False]])
    costs, weighted = Latency(1.0, 10.0, 100.0, free_lag=1.0).costs(delays, ends, torch.tensor([4]))
    assert {name: cost.item() for name, cost in costs.items()} == {"dal": 10, "mean_lag": 7, "head_variance": 2}
    assert weighted.item() == (10 - 4) + 10 * (7 - 4) + 100 * 2


@pytest.mark.parametrize("weight", [0.0, 2.0])
def test_cross_entropy_has_smoothing_and_pulls_the_copies_together(weight):
    torch.manual_seed(0)
    logits = torch.randn(4, 3, 9, dtype=torch.float64, requires_grad=True)
    labels, real = torch.randint(9, (2, 3)).repeat(2, 1), (torch.rand(2, 3) < 0.7).repeat(2, 1)
    nll, loss = cross_entropies(logits, labels, real, 0.1, weight)
    expected = F.cross_entropy(logits[real], labels[real], label_smoothing=0.1, reduction="sum")
    other = logits.detach().roll(2, 0).softmax(-1)
    expected = expected + weight * F.cross_entropy(logits[real], other[real], reduction="sum")
    torch.testing.assert_close(nll, F.cross_entropy(logits[real], labels[real], reduction="sum"))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in (loss, expected)))


def test_an_offline_models_weights_fit_every_policy():
    weights = tiny_translator(POLICIES["offline"]).state_dict()
    for policy in POLICIES.values():
        missing, unexpected = tiny_translator(policy).load_state_dict(weights, strict=False)
        assert not unexpected
        assert all(name.startswith("policy.") for name in missing)


@pytest.mark.parametrize(
    "policy",
    [
        {"kind": "eager"},
        {"unit": "line"},
        {"k": 0},
        {"stride": 1.5},
        {"heads": 3},
        {"temperature": 0},
        {"warmup_share": 1},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(policy):
    with pytest.raises(ValueError, match=f"policy.{next(iter(policy))}"):
        tiny_translator(policy)
