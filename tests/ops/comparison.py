"""Compares an op's result and gradients with its float64 reference."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
BOUNDS = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 1e-2}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    expected = expected.detach().double()
    difference = (actual.detach().double().to(expected.device) - expected).norm()
    return 0.0 if difference == 0 else float(difference / expected.norm())


def assert_close(actual, expected, bound, name="result"):
    finite = expected.isfinite()
    assert torch.equal(actual[~finite].double(), expected[~finite].double()), name
    assert relative_error(actual[finite], expected[finite]) < bound, name


def is_padding(lengths, size):
    return torch.arange(size, device=lengths.device) >= lengths[..., None]


def result_and_gradients(compute, inputs, upstream):
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
    result = compute(*leaves)
    return result.detach(), *torch.autograd.grad(result, [x for x in leaves if x is not None], upstream.to(result))


def assert_matches(compute, define, inputs, result_shape, bound=None):
    """Compares result and gradients under a random upstream gradient, and returns ours."""
    dtype = inputs[0].dtype
    upstream = torch.randn(result_shape, generator=torch.Generator().manual_seed(1))
    actual = result_and_gradients(compute, inputs, upstream)
    wide = [None if x is None else x.double().masked_fill(x.isnan(), 0) for x in inputs]
    expected = result_and_gradients(define, wide, upstream)
    assert all(gradient.dtype == dtype for gradient in actual[1:])
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close(ours, theirs, bound or BOUNDS[dtype], f"gradient {index - 1}" if index else "result")
    return actual
