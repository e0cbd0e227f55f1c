"""The ops under PyTorch's own machinery, and their errors."""

import functools

import pytest
import torch

from seqtrain.ops import BlockLayout, BlockSparseLinear, block_sparse_linear, block_sparse_weight_grad
from tests.ops.block_sparse.cases import layout_of, problem, random_pair

EVERY_BACKEND = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])


def small_problem(device, dtype=torch.float32, tokens=(2, 3), features=(24, 16), **options):
    return problem(device, layout_of(8, *features), tokens, dtype, **{"gate": "trained"} | options)


def compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def test_gradcheck(device):
    case = small_problem(device, torch.float64)
    assert torch.autograd.gradcheck(case.bind(block_sparse_linear), [x.requires_grad_() for x in case.leaves])


@pytest.mark.parametrize("trained", ["x weight bias gate", "weight"])
def test_opcheck(device, trained):
    case = small_problem(device)
    for name in trained.split():
        getattr(case, name).requires_grad_()
    torch.library.opcheck(torch.ops.seqtrain.block_sparse_linear, (*case.leaves, *case.layout.tables(device)))


def test_opcheck_of_the_weight_gradient(device):
    case = small_problem(device)
    arguments = case.weight, [case.x], [case.dy], case.gate, *case.layout.tables(device), 0.5, True
    torch.library.opcheck(torch.ops.seqtrain.block_sparse_weight_grad, arguments)


@EVERY_BACKEND
def test_compiles_without_a_graph_break(device, backend):
    op = compiled(block_sparse_linear, backend)
    for options in ({}, {"tokens": (4, 5), "features": (40, 32)}, {"bias": False, "gate": None}):
        case = small_problem(device, **options)
        assert all(map(torch.equal, case.run(op), case.run()))


@EVERY_BACKEND
def test_the_weight_gradient_compiles(device, backend):
    case = small_problem(device)

    def twice(x, dy, out):
        block_sparse_weight_grad([x, x], [dy, dy], case.layout, gate=case.gate, scale=2, out=out)
        return block_sparse_weight_grad(x, dy, case.layout)

    outs = case.weight.clone(), case.weight.clone()
    case.x.requires_grad_()
    assert torch.equal(compiled(twice, backend)(case.x, case.dy, outs[0]), twice(case.x, case.dy, outs[1]))
    assert torch.equal(*outs)


def test_compiled_code_keeps_the_tables_that_it_copies():
    case = small_problem("meta", gate=None)
    op = compiled(case.bind(block_sparse_linear), "aot_eager")
    for _ in range(2):
        assert op(*case.leaves).shape == case.dy.shape
    assert len(case.layout._tables._copies) == 2


def test_a_compiled_layer_follows_its_layout(device):
    layer, x = BlockSparseLinear(layout_of(8, 48, 32), gated=True).to(device), torch.randn(5, 48, device=device)
    fast = compiled(layer, "aot_eager")
    for density in (0.3, 0.1):
        layer.prune(density)
        layer.compact()
        assert torch.equal(fast(x), layer(x))


@pytest.mark.slow
def test_autocast_is_as_for_a_dense_layer(device):
    case = small_problem(device)
    with torch.autocast(device.type, torch.bfloat16):
        y, *gradients = case.run()
        assert block_sparse_weight_grad(case.x, case.dy, case.layout).dtype == torch.bfloat16
    assert all(gradient.dtype == torch.float32 for gradient in gradients)
    case.x, case.weight, case.bias = (x.bfloat16() for x in case.leaves[:3])
    assert torch.equal(y, case.run()[0])


def test_only_the_gradient_asked_for(device):
    case = small_problem(device)
    for index, expected in enumerate(case.run()[1:]):
        leaves = [x.detach().requires_grad_(position == index) for position, x in enumerate(case.leaves)]
        y = case.bind(block_sparse_linear)(*leaves)
        torch.testing.assert_close(torch.autograd.grad(y, leaves[index], case.dy)[0], expected)


def test_a_layout_first_used_in_inference_mode_can_train(device):
    case = small_problem(device)
    with torch.inference_mode():
        case.layout = BlockLayout(case.layout.mask, 8)
        case.bind(block_sparse_linear)(*case.leaves)
    case.check()


@pytest.mark.parametrize("storage", ["strided", "first", "first strided"])
def test_views_are_not_copied(device, storage):
    case = small_problem(device, tokens=(2, 8), storage=[storage] * 2)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        case.run()
    assert case.x.data_ptr() in saved


@pytest.mark.cuda
@pytest.mark.parametrize("gate", ["fixed", "trained"])
def test_a_cuda_graph_replays_bit_for_bit_with_new_gates(size, dtype, gate):
    case = problem("cuda", layout_of(size), 1100, dtype, gate=gate)
    xs, dys = zip(*(random_pair("cuda", case.layout, 40, dtype) for _ in range(9)), strict=True)

    def step():
        return *case.run(), block_sparse_weight_grad(xs, dys, case.layout, gate=case.gate)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for _ in range(2):
        case.x.normal_()
        case.gate.normal_().relu_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))


LAYOUT = BlockLayout(torch.tensor([[True, False, True], [False, True, False]]), 8)
X, DY, WEIGHT = torch.zeros(5, 24), torch.zeros(5, 16), torch.zeros(3, 8, 8)
linear = functools.partial(block_sparse_linear, x=X, weight=WEIGHT, layout=LAYOUT)
weight_grad = functools.partial(block_sparse_weight_grad, xs=[X], dys=[DY], layout=LAYOUT)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (linear, {"layout": LAYOUT.mask}, "layout must be a BlockLayout, got Tensor"),
        (linear, {"x": DY}, r"x must have shape \(..., 24\) to match the layout, got \(5, 16\)"),
        (linear, {"x": torch.zeros(())}, r"x must have shape \(..., 24\)"),
        (linear, {"x": X.numpy()}, "x must be a tensor, got .*ndarray"),
        (linear, {"bias": True}, "bias must be a tensor, got .*bool"),
        (linear, {"x": X.long()}, "x must be float32"),
        (linear, {"x": X[0].expand(2**31, 24)}, "at most 2147482624 tokens, got 2147483648"),
        (linear, {"weight": WEIGHT[:2]}, r"weight must have shape \(3, 8, 8\).*got \(2, 8, 8\)"),
        (linear, {"weight": WEIGHT.half()}, "weight is torch.float16, but x is torch.float32"),
        (linear, {"bias": X[0]}, r"bias must have shape \(16,\).*got \(24,\)"),
        (linear, {"bias": DY[0].to("meta")}, "bias is on meta, but x is on cpu"),
        (linear, {"gate": torch.ones(2, 3)}, r"gate must have shape \(3,\).*got \(2, 3\)"),
        (linear, {"gate": torch.ones(3).bool()}, "gate must be float32"),
        (weight_grad, {"xs": [], "dys": []}, "at least one, got 0 and 0"),
        (weight_grad, {"xs": [X, X]}, "equally many tensors, at least one, got 2 and 1"),
        (weight_grad, {"xs": [DY]}, r"xs\[0\] must have shape \(..., 24\)"),
        (weight_grad, {"dys": [DY[:4]]}, r"dys\[0\] must have shape \(5, 16\).*got \(4, 16\)"),
        (weight_grad, {"xs": [X, X.half()], "dys": [DY, DY.half()]}, r"xs\[1\] is torch.float16"),
        (weight_grad, {"gate": torch.ones(4)}, r"gate must have shape \(3,\)"),
        (weight_grad, {"out": WEIGHT.half()}, "out is torch.float16"),
        (weight_grad, {"out": WEIGHT[:2]}, r"out must have shape \(3, 8, 8\)"),
        (weight_grad, {"out": WEIGHT.clone().requires_grad_()}, "only under torch.no_grad"),
    ],
)
def test_errors(op, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(**changes)
