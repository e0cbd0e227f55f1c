"""Random block-sparse problems, and their comparison with the reference."""

from dataclasses import dataclass

import torch

from seqtrain.ops import BlockLayout, block_sparse_linear, block_sparse_weight_grad
from seqtrain.ops.block_sparse import reference
from tests.ops.comparison import BOUNDS, assert_close, result_and_gradients

MANY_TOKENS = 6008  # with the default layout, enough that a GPU does not share out the rows


def layout_of(size, in_features=328, out_features=264, kind="random"):
    """Rounds the features up to whole blocks. The defaults then fill no larger tile than they must."""
    rows, columns = -(-out_features // size), -(-in_features // size)
    mask = torch.rand(rows, columns) < {"dense": 1, "empty": 0, "sparse": 0.02, "uneven": 0.05}.get(kind, 0.4)
    if kind != "empty":
        mask[-1, -1] = True
    if kind == "uneven":
        mask[rows // 2], mask[:, columns // 2] = True, True
    if kind == "holes":  # empty rows and columns, enough of them in a run to empty whole tiles
        mask[0], mask[:, 0] = False, False
        mask[rows // 4 : 3 * rows // 4], mask[:, columns // 4 : 3 * columns // 4] = False, False
    return BlockLayout(mask, size)


def stored_as(tensor, storage):
    """The same values in other strides, with NaN in the gaps."""
    if storage == "contiguous":
        return tensor
    if storage.startswith("first"):
        inner = storage.removeprefix("first").strip() or "contiguous"
        return stored_as(tensor.flatten(0, -2).T.contiguous(), inner).T.view(tensor.shape)
    before, after = {"strided": (8, 16), "misaligned": (1, 7), "odd": (0, 3)}[storage]
    return torch.nn.functional.pad(tensor, (before, after), value=torch.nan)[..., before:-after]


def random_gate(layout, device, dtype=torch.float32):
    """About a third are zero, but not the last."""
    gate = torch.randn(layout.blocks)
    gate[:-1][torch.rand(layout.blocks)[:-1] < 0.3] = 0
    return gate.to(device, dtype)


def random_pair(device, layout, tokens, dtype, storage=("contiguous", "contiguous")):
    """(x, dy). `tokens` is a count or the leading dimensions."""
    leading = tokens if isinstance(tokens, tuple) else (tokens,)
    widths = layout.in_features, layout.out_features
    return [
        stored_as(torch.randn(*leading, width, device=device, dtype=dtype), how)
        for width, how in zip(widths, storage, strict=True)
    ]


def widened(tensor):
    return None if tensor is None else tensor.double().nan_to_num(0)


@dataclass
class Problem:
    layout: BlockLayout
    x: torch.Tensor
    dy: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    gate: torch.Tensor | None
    trains_gate: bool

    @property
    def leaves(self):
        return [self.x, self.weight, self.bias, self.gate if self.trains_gate else None]

    def bind(self, op):
        """`op` as a function of the leaves."""
        return lambda x, weight, bias, gate: op(x, weight, self.layout, bias, gate=self.gate if gate is None else gate)

    def run(self, op=block_sparse_linear):
        return result_and_gradients(self.bind(op), self.leaves, self.dy)

    def check(self, bound=None):
        actual = self.run()
        expected = result_and_gradients(
            self.bind(reference.block_sparse_linear), [widened(x) for x in self.leaves], widened(self.dy)
        )
        names = [name for name, x in zip(["dx", "dW", "d_bias", "d_gate"], self.leaves, strict=True) if x is not None]
        for name, ours, theirs in zip(["y", *names], actual, expected, strict=True):
            assert ours.is_contiguous(), name
            assert_close(ours, theirs, bound or BOUNDS[self.x.dtype], name)
        assert actual[0].dtype == self.x.dtype
        return actual


def problem(device, layout, tokens, dtype=torch.float32, *, bias=True, gate=None, **options):
    """`gate` is None, "fixed" or "trained". A fixed gate reaches the weight gradient's kernel."""
    return Problem(
        layout,
        *random_pair(device, layout, tokens, dtype, **options),
        torch.randn(layout.weight_shape, device=device, dtype=dtype) / 8,
        torch.randn(layout.out_features, device=device, dtype=dtype) if bias else None,
        random_gate(layout, device, dtype) if gate else None,
        gate == "trained",
    )


def check_weight_grad(pairs, layout, *, gate=None, scale=1.0, out=None):
    xs, dys = zip(*pairs, strict=True)
    expected = reference.block_sparse_weight_grad(
        [widened(x) for x in xs], [widened(dy) for dy in dys], layout, gate=widened(gate), scale=scale
    )
    if out is not None:
        expected += out
    actual = block_sparse_weight_grad(xs, dys, layout, gate=gate, scale=scale, out=out)
    assert actual.dtype == xs[0].dtype if out is None else actual is out
    assert_close(actual, expected, BOUNDS[actual.dtype])
    return actual
