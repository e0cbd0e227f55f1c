import pytest
import torch

from seqtrain.ops.block_sparse.layout import BLOCK_SIZES
from tests.ops.comparison import DTYPES


@pytest.fixture(params=BLOCK_SIZES, ids="b{}".format)
def size(request):
    return request.param


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def any_dtype(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    """One type for each family of kernels."""
    return request.param
