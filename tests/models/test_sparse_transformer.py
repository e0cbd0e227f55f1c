import pytest
import torch
from torch import nn
from torch.nn import functional as F

from seqtrain.models.norms import unit_rms
from seqtrain.models.positions import rotate, rotations
from seqtrain.models.sparse_transformer import SparseTransformerBlock
from seqtrain.models.sparse_transformer.feed_forward import FeedForward
from seqtrain.models.sparse_transformer.memory import ProductKeyMemory
from seqtrain.models.sparse_transformer.ngrams import NgramEmbedding
from seqtrain.ops import AttentionPattern, sparse_tables
from tests.models.tiny_language_model import MEMORY, PATTERNS, VARIANTS, random_labels, tiny_language_model

variants = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def gradients(model, windows):
    torch.manual_seed(1)
    return torch.autograd.grad(model.costs(windows)["loss"], list(model.parameters()))


@variants
@pytest.mark.parametrize("training", [False, True])
def test_no_output_depends_on_a_later_token_or_another_row(options, training, device):
    model = tiny_language_model(**options, dropout=0.1, token_dropout=0.1).train(training).to(device)
    labels = random_labels(2, 37, device=device)

    def logits(labels):
        torch.manual_seed(0)
        return model(labels).detach()

    for first in (0, 1, 7, 8, 20, 36):
        changed = labels.clone()
        changed[0, first:] = (changed[0, first:] + 1) % 257
        before, after = logits(labels), logits(changed)
        torch.testing.assert_close(after[0, :first], before[0, :first])
        torch.testing.assert_close(after[1], before[1])
        assert training or not torch.allclose(after[0, first], before[0, first])


@variants
@torch.no_grad()
def test_cached_steps_equal_the_full_forward_pass(options, device):
    model, labels = tiny_language_model(**options).to(device), random_labels(2, 40, device=device)
    caches = model.new_caches()
    steps = [model(labels[:, :stop], caches) for stop in (1, 2, 11, *range(12, 30), 40)]
    torch.testing.assert_close(torch.cat(steps, dim=1), model(labels))
    with pytest.raises(ValueError, match="holds 40 positions"):
        model(F.pad(labels, (0, 1)), caches)


@variants
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.slow
def test_every_parameter_learns(options, autocast, device):
    model = tiny_language_model(**options).train().to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss = model.costs(random_labels(2, 41, device=device))["loss"]
    loss.backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_sparse_parts_that_leave_nothing_out_equal_the_dense_ones(device):
    sparse = tiny_language_model(patterns=[{"kind": "window", "size": 40}]).to(device)
    dense = tiny_language_model(**VARIANTS["all dense"]).to(device)
    weights = sparse.state_dict()
    weights["embedding.table.weight"][258:] = 0
    weights = {name: weight for name, weight in weights.items() if not name.endswith("mask")}
    weights["embedding.table.weight"] = weights["embedding.table.weight"][:258]
    for name, module in sparse.named_modules():
        if hasattr(module, "layout"):
            weights[f"{name}.weight"] = module.to_dense().weight
    dense.load_state_dict(weights)
    assert {type(dense.embedding.table), type(dense.blocks[0].feed_forward.input)} == {nn.Embedding, nn.Linear}
    labels = random_labels(2, 40, device=device)
    torch.testing.assert_close(sparse(labels), dense(labels))


def test_layers_take_the_patterns_in_turn():
    model = tiny_language_model(layers=4, patterns=[PATTERNS["strided"], PATTERNS["dense"], AttentionPattern.window(3)])
    expected = [AttentionPattern.strided(5), None, AttentionPattern.window(3), AttentionPattern.strided(5)]
    assert [block.attention.pattern for block in model.blocks] == expected


def test_a_block_alone_sees_just_its_pattern():
    block, x = SparseTransformerBlock(128, 4, PATTERNS["fixed"]), torch.randn(1, 20, 128, requires_grad=True)
    block(x)[0, 18].square().sum().backward()
    assert x.grad[0].any(-1).nonzero().flatten().tolist() == [6, 7, 14, 15, 16, 17, 18]


def test_rotated_scores_depend_on_the_distance_alone():
    rotation = rotations(torch.arange(30), 16)
    q, k = (rotate(torch.randn(16).expand(1, 30, 1, 16), rotation)[0, :, 0] for _ in range(2))
    scores = q @ k.T
    torch.testing.assert_close(scores[7:, 7:], scores[:-7, :-7], atol=1e-4, rtol=0)
    assert len(scores[0].unique()) == 30


@pytest.mark.parametrize(("dim", "block_size", "density"), [(512, 128, 0.25), (384, 32, 0.25), (128, 32, 0.5)])
def test_every_hidden_block_has_as_many_inputs_and_outputs(dim, block_size, density):
    layer = FeedForward(dim, density=density, block_size=block_size)
    reads, writes = layer.input.layout.mask, layer.output.layout.mask
    assert set(reads.sum(1).tolist()) == set(writes.sum(0).tolist()) == {density * dim / block_size}
    assert (writes.float() @ reads.float()).count_nonzero() >= 0.75 * (dim / block_size) ** 2


def test_an_ngram_has_one_row_wherever_it_stands():
    embedding, labels = NgramEmbedding(3, 4, orders=[2, 3], buckets=100_003), random_labels(1, 500) % 3
    rows, text = embedding.rows(labels)[0].tolist(), labels[0].tolist()
    pairs = {(tuple(text[t + 1 - n : t + 1]), rows[t][n - 1]) for t in range(2, 500) for n in (1, 2, 3)}
    assert len(pairs) == len({ngram for ngram, _ in pairs}) == len({row for _, row in pairs}) == 3 + 9 + 27


def test_the_hash_stays_as_checkpoints_know_it():
    prime, multiplier = 2**31 - 1, 1_583_458_089
    code = ((97 + 2) * multiplier + 200 + 2) * multiplier % prime
    rows = NgramEmbedding(258, 4, orders=[2], buckets=1000).rows(torch.tensor([[200, 97]]))
    assert rows[0, 1].tolist() == [97, 258 + code % 1000]


def test_ngram_dropout_keeps_the_token_and_the_mean():
    embedding = NgramEmbedding(2, 1, orders=[2], buckets=5, dropout=0.75)
    embedding.table.weight.data = torch.tensor([10.0] * 2 + [1.0] * 5)[:, None]
    labels = torch.zeros(1, 200, dtype=torch.long)
    assert embedding(labels).unique().tolist() == [10, 14]
    assert embedding.eval()(labels).unique().tolist() == [11]


def test_the_memory_mixes_the_best_of_all_its_values(device):
    memory, x = ProductKeyMemory(16, **MEMORY).to(device), torch.randn(2, 5, 16, device=device)
    queries = unit_rms(memory.query(x).unflatten(-1, (2, 2, 1, 8)))
    rows, columns = (queries * memory.keys).sum(-1).unbind(-2)
    scores, slots = (rows[..., None] + columns[..., None, :]).flatten(-2).topk(3)
    expected = (scores.softmax(-1)[..., None] * memory.values.weight[slots]).sum((2, 3))
    torch.testing.assert_close(memory(x), expected)


def test_tables_can_have_sparse_gradients():
    model = tiny_language_model(ngrams={"sparse": True}, memory={"layers": [1], "sparse": True, **MEMORY}).train()
    model.costs(random_labels(1, 9))["loss"].backward()
    assert [table.grad.is_sparse for table in sparse_tables(model)] == [True, True]


@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.3},
        {"embedding_dropout": 0.3},
        {"token_dropout": 0.3},
        {"feed_forward": {"block_size": 16, "dropout": 0.3}},
        {"ngrams": {"dropout": 0.3}},
    ],
    ids=str,
)
def test_each_regulariser_acts_in_training_only(options):
    model, labels = tiny_language_model(**options), random_labels(2, 20)
    assert model(labels).equal(model(labels))
    assert not model.train()(labels).equal(model(labels))


def test_the_loss_is_the_cross_entropy_and_agreeing_copies_add_no_gradient():
    plain, windows = tiny_language_model().train(), random_labels(2, 21)
    expected = F.cross_entropy(plain(windows[:, :-1]).transpose(1, 2), windows[:, 1:], reduction="sum")
    doubled = tiny_language_model(consistency_weight=1.0).train()
    torch.testing.assert_close([plain.costs(windows)["loss"], doubled.costs(windows)["nll"]], [expected] * 2)
    torch.testing.assert_close(gradients(doubled, windows), gradients(plain, windows), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_activation_checkpointing_saves_less_and_changes_no_gradient(dropout, device):
    results, counts = [], []
    for enabled in (False, True):
        model = tiny_language_model(**VARIANTS["memory"], dropout=dropout, activation_checkpointing=enabled)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            results.append(gradients(model.train().to(device), random_labels(2, 41, device=device)))
        counts.append(len(saved))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert counts[1] < counts[0] / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 3}, "multiple of heads"),
        ({"dim": 512}, "at most 128"),
        ({"key_heads": 3}, "multiple of key_heads"),
        ({"context": 0}, "context must be"),
        ({"patterns": []}, "at least one"),
        ({"patterns": ["fixed"]}, "a pattern is"),
        ({"patterns": [{"kind": "from_blocks"}]}, "a pattern is"),
        ({"patterns": [AttentionPattern.from_blocks(torch.ones(3, 3, dtype=torch.bool), 16)]}, "must be causal"),
        ({"feed_forward": {"block_size": 32}}, "between 1/2 and 1"),
        ({"feed_forward": {"block_size": 128}}, "multiple of the block size"),
        ({"ngrams": {"orders": [1]}}, "at least 2"),
        ({"ngrams": {"dropout": 1}}, "under 1"),
        ({"memory": {"layers": [2]}}, "from 0 to 1"),
        ({"memory": {"layers": [0], "keys": 4}}, "cannot exceed"),
    ],
)
def test_says_what_is_wrong_with_a_setting(options, message):
    with pytest.raises(ValueError, match=message):
        tiny_language_model(**options)
