import random

import pytest
import torch

from seqtrain.ops import RNNTJointLoss, rnnt_joint_loss, rnnt_loss
from seqtrain.ops.rnnt import joint, reference
from tests.ops.comparison import BOUNDS, DTYPES, assert_matches, relative_error, result_and_gradients
from tests.ops.rnnt.cases import OPTIONS, SHAPES, TDT, check_joint, joint_case

# On Hopper, these two take different matrix kernels.
BOTH_PATHS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@BOTH_PATHS
@pytest.mark.parametrize("options", [{}, TDT], ids=["rnnt", "tdt"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(device, shape, options, dtype):
    frames, labels, layout = SHAPES[shape]
    case = joint_case(device, frames, labels, 29, 24, dtype, durations=options.get("durations"), **layout)
    check_joint(case, dropout=0.2, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "hidden"), [(2, 1), (29, 37), (180, 192), (500, 512), (1025, 640), (8193, 72), (40, 2100)]
)
def test_sizes_and_types(device, tokens, hidden, dtype):
    costs, *_ = check_joint(joint_case(device, [31, 18], [9, 12], tokens, hidden, dtype))
    assert costs.dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_activations_and_dropout(device, activation, dropout, dtype):
    check_joint(joint_case(device, [21, 14], [5, 7], 33, 139, dtype), activation=activation, dropout=dropout)


@BOTH_PATHS
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name, dtype):
    # With 254 tokens, the durations straddle two tiles.
    options = OPTIONS[name]
    check_joint(joint_case(device, [23, 14], [5, 7], 254, 32, dtype, durations=options.get("durations")), **options)


@BOTH_PATHS
@pytest.mark.parametrize("blank", [0, 141, -1])
def test_blank_anywhere(device, blank, dtype):
    check_joint(joint_case(device, [8, 6], [3, 4], 300, 16, dtype, blank=blank), blank=blank)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_problems(device, seed):
    draw = random.Random(seed)
    batch, tokens, hidden = draw.randint(1, 4), draw.randint(2, 600), draw.randint(1, 400)
    options = {**draw.choice([{}, *OPTIONS.values()]), "blank": draw.randrange(tokens)}
    frames, labels = ([draw.randint(low, 40) for _ in range(batch)] for low in (1, 0))
    layout = {"blank": options["blank"], "padding": draw.randint(0, 3), "durations": options.get("durations")}
    case = joint_case(device, frames, labels, tokens, hidden, DTYPES[seed % 4], seed=seed, **layout)
    check_joint(case, activation=draw.choice(["tanh", "relu"]), dropout=draw.choice([0, 0.1]), **options)


def test_over_1024_labels(device):
    check_joint(joint_case(device, [9], [1100], 5, 8))


def test_long_lattices_keep_float32_accuracy(device):
    check_joint(joint_case(device, [1500], [300], 8, 8))


@BOTH_PATHS
def test_masked_tokens_and_no_bias(device, dtype):
    encoder, predictor, weight, bias, targets, *lengths = joint_case(device, [9, 7], [3, 4], 600, 16, dtype)
    check_joint((encoder, predictor, weight, None, targets, *lengths))
    bias[:400] = -torch.inf
    *_, d_weight, _ = check_joint((encoder, predictor, weight, bias, targets % 100 + 400, *lengths))
    assert not d_weight[:400].any()


@BOTH_PATHS
def test_an_item_with_no_path_costs_infinity_and_gets_no_gradient(device, dtype):
    options = {"durations": [1, 2]}
    costs, d_encoder, d_predictor, *_ = check_joint(
        joint_case(device, [3, 9, 2], [5, 2, 2], 7, 16, dtype, **options), **options
    )
    assert costs.isposinf().tolist() == [True, False, True]
    assert not d_encoder[[0, 2]].any()
    assert not d_predictor[[0, 2]].any()
    check_joint(joint_case(device, [2], [4], 7, 16, dtype, **options), **options)


@BOTH_PATHS
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_nan_in_a_real_frame_is_not_hidden(device, dtype, activation):
    case = joint_case(device, [6, 6], [2, 2], 9, 16, dtype)
    case[0][0, 3, 5] = torch.nan
    costs, d_encoder, _, d_weight, _ = result_and_gradients(
        lambda *x: rnnt_joint_loss(*x, *case[4:], activation=activation, reduction="none"), case[:4], torch.ones(2)
    )
    assert costs.isnan().tolist() == [True, False]
    assert d_encoder.isnan().flatten(1).any(1).tolist() == [True, False]
    assert d_weight.isnan().any()


def test_empty_batch(device):
    encoder, predictor, weight, bias, *rest = joint_case(device, [3], [2], 5, 8)
    costs, *gradients = result_and_gradients(
        lambda *x: rnnt_joint_loss(*x, *(tensor[:0] for tensor in rest), reduction="none"),
        (encoder[:0], predictor[:0], weight, bias),
        torch.ones(0),
    )
    assert costs.shape == (0,)
    assert not any(gradient.any() for gradient in gradients)


@BOTH_PATHS
def test_any_strides(device, dtype):
    encoder, predictor, weight, bias, *rest = joint_case(device, [7, 5], [3, 2], 9, 16, dtype)
    time_major = encoder.transpose(0, 1).contiguous().transpose(0, 1)
    misaligned = torch.cat([predictor.new_zeros(1), predictor.flatten()])[1:].view_as(predictor)
    check_joint((time_major, misaligned, weight.t().contiguous().t(), bias.repeat_interleave(2)[::2], *rest))


@BOTH_PATHS
@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_one_gradient_at_a_time(device, dtype, index, reduction):
    case = joint_case(device, [7, 5, 6], [3, 2, 1], 9, 16, dtype)
    reduce = getattr(torch, reduction)
    _, *expected = result_and_gradients(
        lambda *x: reduce(rnnt_joint_loss(*x, *case[4:], reduction="none")), case[:4], torch.tensor(2.0)
    )
    case[index].requires_grad_()
    (2 * rnnt_joint_loss(*case, reduction=reduction)).backward()
    assert relative_error(case[index].grad, expected[index]) < BOUNDS[dtype]


@pytest.mark.parametrize("scale", [1e-3, 1024.0])
def test_float16_gradients_follow_the_loss_scale(device, scale):
    case = joint_case(device, [40, 30], [8, 9], 4000, 32, torch.float16)
    assert_matches(
        lambda *x: scale / 8 * rnnt_joint_loss(*x, *case[4:], reduction="none"),
        lambda *x: scale / 8 * reference.rnnt_costs(reference.joint_logits(*x), *case[4:]),
        case[:4],
        (2,),
    )


def test_the_module_drops_only_in_training_and_follows_the_seed(device):
    case = joint_case(device, [7, 5], [3, 2], 9, 16)
    loss = RNNTJointLoss(dropout=0.5)
    torch.manual_seed(0)
    first, second = loss(*case), loss(*case)
    torch.manual_seed(0)
    assert loss(*case) == first != second
    assert loss.eval()(*case) == rnnt_joint_loss(*case)


def overfit(case, steps):
    inputs = [x.nan_to_num().float().requires_grad_() for x in case[:4]]
    optimizer = torch.optim.Adam(inputs, lr=0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        rnnt_joint_loss(*inputs, *case[4:]).backward()
        optimizer.step()
    return (*(x.detach().double() for x in inputs), *case[4:])


@pytest.mark.parametrize("model", ["new", "uniform", "learning", "trained", "tdt", "clamped"])
def test_skipping_cells_adds_under_1e5_relative_error(device, model, monkeypatch):
    """In float64, where skipping is the only error that shows."""
    options = {"tdt": TDT, "clamped": {"clamp": 1e-3}}.get(model, {})
    frames, labels = ([100, 70], [25, 20]) if model in ("learning", "trained") else ([400, 280], [90, 63])
    case = joint_case(device, frames, labels, 30, 16, torch.float64, durations=options.get("durations"))
    case[2].mul_(0.01 if model == "uniform" else 0.6)
    case = overfit(case, {"learning": 15, "trained": 300}.get(model, 0))

    def gradients(tolerance):
        monkeypatch.setattr(joint, "FLOAT64_SKIP_TOLERANCE", tolerance)
        return result_and_gradients(lambda *x: rnnt_joint_loss(*x, *case[4:], **options), case[:4], torch.ones(()))[1:]

    for skipping, complete in zip(gradients(joint.SKIP_TOLERANCE), gradients(0.0), strict=True):
        assert 0 < relative_error(skipping, complete) < 1e-5


@BOTH_PATHS
@pytest.mark.parametrize("hypotheses", [1, 2])
def test_batches_larger_than_the_scratch(device, dtype, hypotheses):
    """Against `rnnt_loss`, because the reference would take too long at this size."""
    size, tokens, hidden = (260, 2000, 1500) if device.type == "cuda" else (50, 2000, 100)
    frames = [size, size // 2, size - 3, size - 20]
    labels = [[size // 2 - 3 * item - n for n in range(hypotheses)] for item in range(4)]
    case = joint_case(device, frames, labels, tokens, hidden, dtype)
    assert_matches(
        lambda *x: rnnt_joint_loss(*x, *case[4:], reduction="none"),
        lambda *x: rnnt_loss(reference.joint_logits(*x), *case[4:], reduction="none"),
        case[:4],
        (4, hypotheses),
    )


@pytest.mark.cuda
def test_more_than_two_billion_logits_in_bounded_memory():
    case = joint_case("cuda", [400] * 16, [99] * 16, 8193, 64, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    costs, *gradients = result_and_gradients(
        lambda *x: rnnt_joint_loss(*x, *case[4:], reduction="none"), case[:4], torch.eye(16)[15]
    )
    assert torch.cuda.max_memory_allocated() - before < 512 * 2**20
    expected_cost, *expected = result_and_gradients(
        lambda e, p, w, b: rnnt_loss(reference.joint_logits(e[15:], p[15:], w, b), *(x[15:] for x in case[4:])),
        [x.double() for x in case[:4]],
        torch.ones(()),
    )
    for ours, theirs in zip([costs[15], *gradients], [expected_cost, *expected], strict=True):
        assert relative_error(ours, theirs) < 1e-2


@pytest.mark.cuda
def test_float32_uses_tf32_only_when_allowed(monkeypatch):
    case = joint_case("cuda", [31, 18], [9, 12], 100, 256)
    exact = check_joint(case, 1e-5)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert relative_error(check_joint(case, 2e-3)[1], exact[1]) > 1e-5
