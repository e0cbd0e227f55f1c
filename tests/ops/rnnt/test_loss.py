import json
import random

import pytest
import torch
import torchaudio

from seqtrain.ops import RNNTLoss, rnnt_loss
from tests.ops.comparison import DTYPES, relative_error
from tests.ops.rnnt.cases import OPTIONS, SHAPES, TDT, check_loss, logit_case


@pytest.mark.parametrize("options", [{}, TDT], ids=["rnnt", "tdt"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(device, shape, options):
    frames, labels, layout = SHAPES[shape]
    check_loss(logit_case(device, frames, labels, 29, durations=options.get("durations"), **layout), **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [2, 29, 500, 8193])
def test_vocabularies_and_types(device, tokens, dtype):
    costs, _ = check_loss(logit_case(device, [9, 5], [3, 4], tokens, dtype))
    assert costs.dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name, dtype):
    options = OPTIONS[name]
    check_loss(logit_case(device, [23, 14], [5, 7], 12, dtype, durations=options.get("durations")), **options)


@pytest.mark.parametrize("blank", [0, 5, 11, -1, -3])
@pytest.mark.parametrize("options", [{}, TDT], ids=["rnnt", "tdt"])
def test_blank_anywhere(device, blank, options):
    case = logit_case(device, [8, 6], [3, 4], 12, blank=blank, durations=options.get("durations"))
    check_loss(case, blank=blank, **options)


@pytest.mark.parametrize("name", ["clamp", "fastemit", "tdt"])
def test_log_probabilities_as_input(device, name):
    options = OPTIONS[name]
    case = logit_case(device, [8, 6], [3, 4], 12, durations=options.get("durations"))
    check_loss(case, fused_log_softmax=False, **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(device, seed):
    draw = random.Random(seed)
    batch, tokens = draw.randint(1, 4), draw.randint(2, 70)
    options = {**draw.choice([{}, *OPTIONS.values()]), "blank": draw.randrange(tokens)}
    frames, labels = ([draw.randint(low, 40) for _ in range(batch)] for low in (1, 0))
    layout = {"blank": options["blank"], "padding": draw.randint(0, 3), "durations": options.get("durations")}
    check_loss(logit_case(device, frames, labels, tokens, seed=seed, **layout), **options)


@pytest.mark.parametrize(("labels", "options"), [(1100, {}), (1100, TDT), (3100, {})], ids=["rnnt", "tdt", "3100"])
def test_over_1024_labels(device, labels, options):
    check_loss(logit_case(device, [9], [labels], 5, durations=options.get("durations")), **options)


@pytest.mark.parametrize("options", [{}, pytest.param(TDT, marks=pytest.mark.slow)], ids=["rnnt", "tdt"])
def test_long_lattices_keep_float32_accuracy(device, options):
    check_loss(logit_case(device, [1500], [300], 8, durations=options.get("durations"), scale=1.0), **options)


def test_large_logits_keep_float32_accuracy(device):
    logits, *rest = logit_case(device, [20, 15], [6, 4], 40)
    check_loss((logits + 30_000, *rest))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_masked_tokens(device, dtype):
    logits, targets, *lengths = logit_case(device, [9, 7], [3, 4], 200, dtype)
    targets = targets % 50 + 100
    logits[..., :100] = -torch.inf
    logits[:, ::2, :, 100:125] = -torch.inf
    _, gradient = check_loss((logits, targets, *lengths))
    assert not gradient[logits == -torch.inf].any()


def test_an_item_with_no_path_costs_infinity_and_gets_no_gradient(device):
    logits, targets, *lengths = logit_case(device, [6, 6, 6], [2, 2, 2], 5)
    logits[0, :, :, targets[0, 1]] = -torch.inf
    logits[2, 5, 2] = -torch.inf
    logits.requires_grad_()
    costs = rnnt_loss(logits, targets, *lengths, reduction="none")
    costs.sum().backward()
    assert costs.isposinf().tolist() == [True, False, True]
    assert not logits.grad[[0, 2]].any()
    assert logits.grad[1].isfinite().all()
    assert logits.grad[1].any()


@pytest.mark.parametrize("size", [0, 3])
def test_no_frames_means_no_path(device, size):
    logits = torch.randn(1, size, 3, 5, device=device, requires_grad=True)
    cost = rnnt_loss(logits, *(torch.tensor(x, device=device) for x in ([[1, 2]], [0], [2])))
    assert cost == torch.inf
    assert not torch.autograd.grad(cost, logits)[0].any()


def test_nan_in_a_real_cell_is_not_hidden(device):
    logits, *rest = logit_case(device, [6, 6], [2, 2], 40)
    logits[0, 3, 1, 17] = torch.nan
    costs = rnnt_loss(logits.requires_grad_(), *rest, reduction="none")
    costs.sum().backward()
    assert costs.isnan().tolist() == [True, False]
    assert logits.grad.isnan().flatten(1).any(1).tolist() == [True, False]


def test_empty_batch(device):
    logits = torch.zeros(0, 4, 3, 5, device=device, requires_grad=True)
    none = torch.zeros(0, dtype=torch.int32, device=device)
    costs = rnnt_loss(logits, none.view(0, 2), none, none, reduction="none")
    assert costs.shape == (0,)
    assert torch.autograd.grad(costs.sum(), logits)[0].shape == logits.shape


def test_any_strides(device):
    logits, targets, frames, labels = logit_case(device, [7, 5], [3, 2], 9)
    spread = [torch.stack([x, x], dim=-1)[..., 1] for x in (targets, frames, labels)]
    check_loss((logits.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0), *spread))
    check_loss((torch.cat([logits.new_zeros(1), logits.flatten()])[1:].view_as(logits), targets, frames, labels))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("clamp", "fused", "blank"), [(-1, True, -1), (0.1, True, 0), (-1, False, 3)])
def test_is_a_drop_in_for_torchaudio(device, reduction, clamp, fused, blank):
    logits, targets, *lengths = logit_case("cpu", [12, 9], [5, 3], 10, blank=blank)
    logits = logits.nan_to_num() if fused else logits.nan_to_num().log_softmax(-1)
    results = []
    for loss, where in ((RNNTLoss, device), (torchaudio.transforms.RNNTLoss, "cpu")):
        leaf = logits.to(where, copy=True).requires_grad_()
        cost = loss(blank, clamp, reduction, fused)(leaf, *(x.to(where) for x in (targets % 10, *lengths)))
        (3 * cost).sum().backward()
        results.append((cost, leaf.grad))
    for ours, theirs in zip(*results, strict=True):
        assert relative_error(ours, theirs) < 1e-4


def test_known_answers(device, test_data):
    cases = json.loads((test_data / "rnnt_vectors.json").read_text())
    assert len(cases) == 10
    for case in cases:
        logits = torch.tensor(case["logits"], device=device)
        fused = case["gradients_wrt"] == "logits"
        leaf = (logits if fused else logits.log_softmax(-1)).requires_grad_()
        indices = [
            torch.tensor(case[key], dtype=torch.int32, device=device)
            for key in ("targets", "logit_lengths", "target_lengths")
        ]
        options = {key: case[key] for key in ("blank", "clamp", "durations", "sigma") if key in case}
        costs = rnnt_loss(leaf, *indices, reduction="none", fused_log_softmax=fused, **options)
        costs.sum().backward()
        assert relative_error(costs, torch.tensor(case["costs"])) < 1e-4, case["name"]
        assert relative_error(leaf.grad, torch.tensor(case["gradients"])) < 1e-4, case["name"]


@pytest.mark.slow
def test_more_than_two_billion_logits(device):
    frames, labels, tokens = 260, 31, 2**17 + 1
    small, *rest = logit_case(device, [3, 2], [2, labels], tokens, torch.bfloat16)
    targets, _, lengths = (x.flip(0) for x in rest)
    # The second item's last real cells lie past element 2^31.
    logits = torch.zeros(2, frames, labels + 1, tokens, dtype=torch.bfloat16, device=device)
    logits[1, :, :3] = torch.randn(frames, 3, tokens, device=device)
    logits[0, :2] = small[1, :2]
    frame_lengths = torch.tensor([2, frames], device=device)
    alone = check_loss((logits[1:, :, :3].clone(), targets[1:, :2], frame_lengths[1:], lengths[1:]))
    upstream = torch.randn(1, generator=torch.Generator().manual_seed(1)).to(device).expand(2)
    costs = rnnt_loss(logits.requires_grad_(), targets, frame_lengths, lengths, reduction="none")
    (gradient,) = torch.autograd.grad(costs, logits, upstream)
    assert logits[0].numel() + logits[1, :-1].numel() > 2**31
    assert relative_error(costs[1:], alone[0]) < 1e-6
    assert relative_error(gradient[1:, :, :3], alone[1]) < 1e-3
    assert not gradient[1, -1, 3:].any()


class TestReuseLogits:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("offset", [0, 1])
    def test_the_gradient_takes_the_logits_place(self, device, dtype, offset):
        logits, *rest = logit_case(device, [9, 5], [3, 4], 45, dtype, durations=TDT["durations"])
        (expected,) = torch.autograd.grad(rnnt_loss(logits.requires_grad_(), *rest, **TDT), logits)
        copy = torch.cat([logits.new_zeros(offset), logits.flatten()])[offset:].view_as(logits)
        (gradient,) = torch.autograd.grad(rnnt_loss(copy, *rest, reuse_logits=True, **TDT), copy)
        assert gradient.data_ptr() == copy.data_ptr()
        assert torch.equal(gradient, expected)

    def test_a_second_backward_pass_raises(self, device):
        logits, *rest = logit_case(device, [5], [2], 6)
        cost = rnnt_loss(logits.requires_grad_(), *rest, reuse_logits=True)
        cost.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            cost.backward()

    def test_a_layer_that_needs_the_logits_raises(self, device):
        logits, *rest = logit_case(device, [5], [2], 6)
        cost = rnnt_loss(logits.requires_grad_().log_softmax(-1), *rest, reuse_logits=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            cost.backward()

    def test_logits_survive_without_a_backward_pass(self, device):
        logits, *rest = logit_case(device, [5], [2], 6)
        before = logits.clone()
        rnnt_loss(logits.requires_grad_(), *rest, reuse_logits=True)
        assert torch.equal(logits, before)

    @pytest.mark.cuda
    def test_nothing_of_the_logits_size_is_allocated(self):
        logits, *rest = logit_case("cuda", [50, 40], [20, 15], 2000)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        rnnt_loss(logits.requires_grad_(), *rest, reuse_logits=True).backward()
        assert torch.cuda.max_memory_allocated() - before < logits.nbytes / 10
