"""Greedy search replayed as CUDA graphs. A step is some sixty small kernels, and would otherwise wait on Python."""

import gc
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from seqtrain.decoding.greedy_step import Cursor, GreedyStep
from seqtrain.models.transducer import Transducer

_STEPS_PER_GRAPH = 8
_FEWEST_ROWS = 1 << 14

_caches: "weakref.WeakKeyDictionary[Transducer, _Cache]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()  # a model's searches share its buffers


def replay_steps(model: Transducer, frames: Tensor, cursor: Cursor, max_symbols: int) -> tuple[Cursor, Tensor]:
    """Take `GreedyStep`s until all items have ended. Gives the cursor and the records, (steps, B, 4), on the CPU."""
    # Buffers made in inference mode, the generator's among them, could not be written outside it.
    with _lock, torch.inference_mode(False), torch.no_grad(), torch.cuda.device(frames.device):
        signature = _signature(model, max_symbols)
        cache = _caches.get(model)
        if cache is None or cache.signature != signature or len(cache.frames) < len(frames):
            cache = _caches[model] = _Cache(signature, frames)
        cache.frames[: len(frames)] = frames
        size = _power_of_two(len(cursor.row))
        if size not in cache.graphs:
            cache.graphs[size] = _Graph(GreedyStep(model, size, max_symbols, frames.device), cache, cursor, size)
        return cache.graphs[size].run(cursor)


def _signature(model: Transducer, max_symbols: int) -> list[Any]:
    """All that a graph takes for granted. It reads the weights where they lie, so their values may change."""
    parts = model.predictor, model.joint
    tensors = [tensor for part in parts for tensor in (*part.parameters(), *part.buffers())]
    return [
        max_symbols,
        torch.backends.cuda.matmul.fp32_precision,
        *(module for part in parts for module in part.modules()),
        *((StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr()) for tensor in tensors),
    ]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Cache:
    """A model's graphs, one for each power of two of the batch size. They share the frames, whatever their number."""

    def __init__(self, signature: list[Any], frames: Tensor) -> None:
        self.signature = signature
        self.frames = frames.new_zeros(max(_FEWEST_ROWS, _power_of_two(len(frames))), frames.shape[1])
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.graphs: dict[int, _Graph] = {}


class _Graph:
    def __init__(self, step: GreedyStep, cache: _Cache, like: Cursor, size: int) -> None:
        self._step = step  # the graph reads its tables
        self._buffers = [tensor.new_zeros(*tensor.shape[:-2], size, tensor.shape[-1]) for tensor in like.tensors()]
        self._cursor = cursor = Cursor.from_tensors(self._buffers)
        _, record = step(cache.frames, cursor)  # cuBLAS cannot start up in a capture
        self._records, self._unfinished = record.new_zeros(_STEPS_PER_GRAPH, *record.shape), cursor.unfinished()
        self._graph = torch.cuda.CUDAGraph()
        gc.collect()  # nor may another graph be freed in one
        # Other threads go on pinning batches.
        with torch.cuda.graph(self._graph, cache.pool, cache.stream, capture_error_mode="thread_local"):
            for index in range(_STEPS_PER_GRAPH):
                cursor, self._records[index] = step(cache.frames, cursor)
            for buffer, tensor in zip(self._buffers, cursor.tensors(), strict=True):
                buffer.copy_(tensor)
            self._unfinished.copy_(cursor.unfinished())

    def run(self, cursor: Cursor) -> tuple[Cursor, Tensor]:
        size = len(cursor.row)
        self._cursor.end.zero_()  # spare items have ended
        in_use = [buffer.narrow(-2, 0, size) for buffer in self._buffers]
        for buffer, tensor in zip(in_use, cursor.tensors(), strict=True):
            buffer.copy_(tensor)
        records: list[Tensor] = []
        while not records or self._unfinished:
            self._graph.replay()
            records.append(self._records[:, :size].clone())
        return Cursor.from_tensors([buffer.clone() for buffer in in_use]), torch.cat(records).cpu()
