import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from seqtrain.ops import EmbeddingBag, RowwiseAdamW, clip_grad_norm_, sparse_tables
from tests.ops.comparison import DTYPES
from tests.ops.rowwise.cases import never_waiting_for_the_gpu, set_gradients, sparse_gradient, table_and_bias

OPTIONS = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}


def train(optimizer, seeds):
    for seed in seeds:
        set_gradients(*optimizer.param_groups[0]["params"], seed)
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_follow_the_documented_rule(device, dtype):
    table, bias = table_and_bias(device, dtype)
    optimizer = RowwiseAdamW([table, bias], **OPTIONS)
    expected = table.detach().double().clone()
    mean, square = torch.zeros_like(expected), torch.zeros_like(expected)
    for step in range(1, 9):
        train(optimizer, [step])
        gradient = sparse_gradient(table, step).to_dense().double()
        rows = gradient.any(1)
        mean[rows] = 0.8 * mean[rows] + 0.2 * gradient[rows]
        square[rows] = 0.95 * square[rows] + 0.05 * gradient[rows] ** 2
        direction = mean / (1 - 0.8**step) / ((square / (1 - 0.95**step)).sqrt() + 1e-3)
        expected[rows] -= 0.05 * (direction + 0.3 * expected)[rows]
        assert_close(table.detach(), expected.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_gradients_get_torchs_fused_step(device, dtype):
    ours, theirs = table_and_bias(device, dtype), table_and_bias(device, dtype)
    optimizer = torch.optim.AdamW(theirs[1:], **OPTIONS, fused=True)
    train(RowwiseAdamW(ours, **OPTIONS), range(4))
    for seed in range(4):
        set_gradients(*theirs, seed)
        optimizer.step()
    assert torch.equal(ours[1], theirs[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_table_is_the_rounded_float32_one(device, dtype):
    narrow = table_and_bias(device, dtype)[0]
    start, wide = narrow.detach().clone(), narrow.detach().float().requires_grad_()
    optimizer = RowwiseAdamW([narrow, wide], lr=1e-4)  # most single steps are lost to rounding
    for step in range(60):
        gradient = (sparse_gradient(narrow, step % 3) * 1e-4).coalesce()  # whose square underflows float16
        narrow.grad = gradient.to_dense() if step % 20 == 19 else gradient
        wide.grad = narrow.grad.float()
        optimizer.step()
    assert torch.equal(narrow, wide.to(dtype))
    assert not torch.equal(narrow, start)


def test_a_step_keeps_what_others_wrote_to_a_16_bit_table(device):
    table, bias = table_and_bias(device, torch.bfloat16)
    optimizer = RowwiseAdamW([table, bias])
    train(optimizer, [0])
    nn.init.constant_(table, 64)
    train(optimizer, [0])
    assert (table == 64).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_state_dict_round_trips(device, dtype):
    whole = table_and_bias(device, dtype)
    first, file = RowwiseAdamW(whole, **OPTIONS), io.BytesIO()
    train(first, range(3))
    torch.save(first.state_dict(), file)
    resumed = [parameter.detach().clone().requires_grad_() for parameter in whole]
    second = RowwiseAdamW(resumed)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    for optimizer in (first, second):
        train(optimizer, range(3, 6))
    assert_close(resumed, whole, rtol=0, atol=0)
    assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)


def test_a_gradient_without_rows_is_no_step(device):
    table, bias = table_and_bias(device)
    optimizer, start = RowwiseAdamW([table, bias]), table.detach().clone()
    set_gradients(table, bias, seed=0, count=0)
    assert optimizer.step(lambda: 7) == 7
    assert torch.equal(table, start)
    assert table not in optimizer.state


@pytest.mark.parametrize("dim", [1, 4])
def test_a_step_allocates_nothing_of_the_tables_size(device, dim):
    layer = EmbeddingBag(2**21, dim, sparse=True, device=device)
    optimizer = RowwiseAdamW(layer.parameters())

    def step():
        for rows in ([[7, 3]], [[3, 2**17]]):
            layer(torch.tensor(rows, device=device)).sum().backward()
        clip_grad_norm_(layer.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    assert 0 < max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profiler.events()) < 2**21


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_coalesced_gradient_is_clipped_and_applied_without_waiting(dtype):
    table, bias = table_and_bias("cuda", dtype)
    optimizer = RowwiseAdamW([table, bias])
    set_gradients(table, bias, seed=0)
    table.grad = table.grad.coalesce()
    with never_waiting_for_the_gpu():
        clip_grad_norm_([table, bias], 0.1)
        optimizer.step()


def test_sparse_tables_are_found_once_each():
    model = nn.Sequential(EmbeddingBag(3, 2, sparse=True), nn.Embedding(3, 2, sparse=True), nn.Embedding(3, 2))
    assert sparse_tables(model) == [model[0].weight, model[1].weight]
    model[1].weight = model[0].weight
    assert sparse_tables(model) == [model[0].weight]


@pytest.mark.parametrize(
    "option", [{"lr": -1}, {"eps": -1}, {"weight_decay": float("nan")}, {"betas": (0.9, 1)}, {"amsgrad": True}]
)
def test_a_wrong_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        RowwiseAdamW([{"params": table_and_bias("cpu"), **option}])


def test_a_gradient_of_single_elements_is_refused():
    table, _ = table_and_bias("cpu")
    table.grad = torch.ones_like(table).to_sparse()
    with pytest.raises(ValueError, match="whole rows"):
        RowwiseAdamW([table]).step()


@pytest.mark.parametrize("view", [lambda x: x[:, :2], lambda x: x[::2], lambda x: x.T], ids=["columns", "rows", "T"])
def test_a_parameter_that_is_a_view_changes_only_its_own_elements(device, view):
    storages = torch.randn(10, 4, device=device).repeat(2, 1, 1)
    for storage, make in zip(storages, (RowwiseAdamW, torch.optim.AdamW), strict=True):
        parameter = nn.Parameter(view(storage))
        optimizer = make([parameter], **OPTIONS)
        for _ in range(2):
            parameter.grad = parameter.detach().cos().contiguous()
            optimizer.step()
    assert_close(*storages)
