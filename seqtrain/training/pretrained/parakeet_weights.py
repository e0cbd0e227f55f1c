"""The names and shapes of a transducer's tensors in `transformers`' Parakeet, in both directions."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

# Ours, then theirs. Each is a run of whole parts of a dotted name, and a name takes every one that it holds.
_RENAMED = {
    "subsampling.stages.0": "subsampling.layers.0",
    "subsampling.stages.1.0": "subsampling.layers.2",
    "subsampling.stages.1.1": "subsampling.layers.3",
    "subsampling.stages.2.0": "subsampling.layers.5",
    "subsampling.stages.2.1": "subsampling.layers.6",
    "subsampling.projection": "subsampling.linear",
    "encoder.blocks": "encoder.layers",
    "feed_forward_in_norm": "norm_feed_forward1",
    "feed_forward_in.expand": "feed_forward1.linear1",
    "feed_forward_in.contract": "feed_forward1.linear2",
    "attention_norm": "norm_self_att",
    "attention.query_key_value": "self_attn.q_proj",
    "attention.position": "self_attn.relative_k_proj",
    "attention.content_bias": "self_attn.bias_u",
    "attention.position_bias": "self_attn.bias_v",
    "attention.output": "self_attn.o_proj",
    "convolution_norm": "norm_conv",
    "convolution.gate": "conv.pointwise_conv1",
    "convolution.depthwise": "conv.depthwise_conv",
    "convolution.norm": "conv.norm",
    "convolution.output": "conv.pointwise_conv2",
    "feed_forward_out_norm": "norm_feed_forward2",
    "feed_forward_out.expand": "feed_forward2.linear1",
    "feed_forward_out.contract": "feed_forward2.linear2",
    "output_norm": "norm_out",
    "predictor.embedding": "decoder.embedding",
    "predictor.lstm": "decoder.lstm",
    "joint.predictor_projection": "decoder.decoder_projector",
    "joint.encoder_projection": "encoder_projector",
    "joint.output": "joint.head",
}
_PROJECTIONS = (".q_proj.", ".k_proj.", ".v_proj.")  # which we compute in one product
_HEAD_BIASES = ("content_bias", "position_bias")
_POINTWISE = ("convolution.gate.weight", "convolution.output.weight")


def from_parakeet(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor that we do not know keeps its name, and so is reported when the model takes its weights."""
    ours = {}
    for their_name, tensor in theirs.items():
        name = _rename(their_name, zip(_RENAMED.values(), _RENAMED, strict=True))
        if _PROJECTIONS[0] in their_name:
            parts = (their_name.replace(_PROJECTIONS[0], part) for part in _PROJECTIONS)
            ours[name] = torch.cat([theirs[part] for part in parts if part in theirs])
        elif name.endswith(_HEAD_BIASES):
            ours[name] = tensor.unsqueeze(-2)
        elif name.endswith(_POINTWISE):
            ours[name] = tensor.squeeze(-1)
        elif not any(part in their_name for part in _PROJECTIONS):
            ours[name] = tensor
    return ours


def to_parakeet(ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    theirs = {}
    for name, tensor in ours.items():
        their_name = _rename(name, _RENAMED.items())
        if _PROJECTIONS[0] in their_name:
            for part, rows in zip(_PROJECTIONS, tensor.chunk(len(_PROJECTIONS)), strict=True):
                theirs[their_name.replace(_PROJECTIONS[0], part)] = rows
        elif name.endswith(_HEAD_BIASES):
            theirs[their_name] = tensor.squeeze(-2)
        elif name.endswith(_POINTWISE):
            theirs[their_name] = tensor.unsqueeze(-1)
        else:
            theirs[their_name] = tensor
    return theirs


def _rename(name: str, pairs: Iterable[tuple[str, str]]) -> str:
    dotted = f".{name}."
    for old, new in pairs:
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted.strip(".")
