import torch

from seqtrain.models.sparse_transformer import SparseTransformer

PATTERNS = {
    "fixed": {"kind": "fixed", "block": 8, "summary": 2},
    "strided": {"kind": "strided", "stride": 5},
    "window": {"kind": "window", "size": 6},
    "dense": {"kind": "dense"},
}
MEMORY = {"keys": 8, "heads": 2, "top_k": 3, "key_dim": 8}
VARIANTS = {
    **{name: {"patterns": [pattern]} for name, pattern in PATTERNS.items()},
    "all dense": {"patterns": [None], "feed_forward": {"density": 1}, "ngrams": None},
    "memory": {"memory": {"layers": [0, 1], **MEMORY}},
    "grouped": {"key_heads": 1, "query_key_norm": True, "patterns": [PATTERNS["fixed"], PATTERNS["dense"]]},
}


def tiny_language_model(vocab_size=256, **options):
    """In evaluation mode, with no weight left at zero."""
    torch.manual_seed(0)
    sizes = {"dim": 64, "heads": 2, "layers": 2, "context": 40, "patterns": [PATTERNS["window"], PATTERNS["fixed"]]}
    parts = {"feed_forward": {"block_size": 16}, "ngrams": {"orders": [2, 4], "buckets": 50}}
    model = SparseTransformer(vocab_size, **sizes | parts | options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1)
    return model.eval()


def random_labels(*shape, device="cpu", seed=0):
    return torch.randint(257, shape, generator=torch.Generator().manual_seed(seed)).to(device)
