"""One network as one ONNX file."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seqtrain.models.transducer import Transducer

_OPSET = 18


class Input(NamedTuple):
    example: Tensor
    free_axes: tuple[int, ...] = (0,)


class Graph(NamedTuple):
    network: nn.Module
    inputs: Mapping[str, Input]
    outputs: Sequence[str]
    metadata: Mapping[str, object] = {}

    def save(self, path: Path) -> None:
        """Weights of over 2 GB go to a second file, whose name adds `.data`."""
        with _quiet_exporter(), torch.no_grad():
            program = torch.onnx.export(
                self.network.eval(),
                tuple(item.example for item in self.inputs.values()),
                input_names=list(self.inputs),
                output_names=self.outputs,
                dynamic_shapes=[
                    dict.fromkeys(item.free_axes, torch.export.Dim.DYNAMIC) for item in self.inputs.values()
                ],
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
            assert program is not None
            for node in program.model.graph.all_nodes():
                node.metadata_props.clear()  # stack traces, with this machine's paths
            program.model.metadata_props.update({key: str(value) for key, value in self.metadata.items()})
            program.save(path)


class Graphs(NamedTuple):
    """Under sherpa-onnx's names for the encoder, the predictor and the joint."""

    encoder: Graph
    decoder: Graph
    joiner: Graph


class Part(nn.Module):
    """Some of a transducer, with the inputs and outputs that sherpa-onnx expects."""

    def __init__(self, model: Transducer) -> None:
        super().__init__()
        self.model = model

    def encode(self, features: Tensor, frame_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised features to the joint's input."""
        # The exporter takes it for granted that there is more than one encoder frame.
        features = F.pad(features, (0, 0, 0, 2 * self.model.encoder.stride))
        encoded, frame_counts = self.model.encoder(features, frame_counts)
        return self.model.joint.encoder_projection(encoded), frame_counts


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its warnings are about its own insides, and packages that we do not use."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
