"""A streaming recogniser's errors and delay at each chunk size."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seqtrain.decoding.recognizer import Recognizer
from seqtrain.decoding.transducer_greedy import greedy_search
from seqtrain.models.transducer import Transducer
from seqtrain.models.transducer.encoder_stream import EncoderStream
from seqtrain.training.emission_delay import end_of_speech, last_emission_time
from seqtrain.training.normalization import Normalization
from seqtrain.training.transcript_scores import TranscriptScores

_LONGEST_MASKED_SECONDS = 60  # a masked pass is faster than a stream, but its memory grows with the length's square


class Streamed(NamedTuple):
    text: str
    delay: float | None
    """Seconds from the end of speech to the last piece, if there are both."""


@torch.no_grad()
def stream_batch(
    recognizer: Recognizer, audio: Tensor, lengths: Tensor, sizes_ms: Sequence[int]
) -> list[dict[int, Streamed]]:
    """What a stream makes of each item, by chunk size."""
    results: list[dict[int, Streamed]] = [{} for _ in audio]
    if not sizes_ms:
        return results
    model, tokenizer = recognizer.model, recognizer.tokenizer
    clips = (row[:length] for row, length in zip(audio.numpy(force=True), lengths.tolist(), strict=True))
    ends = [end_of_speech(clip, model.sample_rate) for clip in clips]
    for size in sizes_ms:
        paths = greedy_search(model, *_encode(model, audio, lengths, size))
        for result, path, end in zip(results, paths, ends, strict=True):
            emitted = last_emission_time(path, model, tokenizer, size)
            delay = None if emitted is None or end is None else emitted - end
            result[size] = Streamed(tokenizer.decode([emission.label for emission in path]), delay)
    return results


def _encode(model: Transducer, audio: Tensor, lengths: Tensor, chunk_ms: int) -> tuple[Tensor, Tensor]:
    if audio.shape[1] <= _LONGEST_MASKED_SECONDS * model.sample_rate:
        return model.encode(audio, lengths, chunk_ms)
    rows = []
    for samples, length in zip(audio, lengths.tolist(), strict=True):
        stream = EncoderStream(model, chunk_ms)
        rows.append(torch.cat(stream.feed(samples[: max(1, length)]) + stream.finish(), dim=1)[0])
    return pad_sequence(rows, batch_first=True), lengths.new_tensor(list(map(len, rows)))


def streaming_metrics(
    references: Sequence[str], results: Sequence[Mapping[int, Streamed]], normalization: Normalization
) -> dict[str, float]:
    """Delays count only where the last word is right, or else dropping that word would pass for speed."""
    metrics = {}
    for size in results[0] if results else ():
        pairs = [(said, result[size]) for said, result in zip(references, results, strict=True)]
        scores = TranscriptScores(((said, heard.text) for said, heard in pairs), normalization)
        metrics[f"wer_{size}ms"] = scores.rates()["wer"]
        delays = [
            heard.delay
            for said, heard in pairs
            if heard.delay is not None and normalization(said).split()[-1:] == normalization(heard.text).split()[-1:]
        ]
        if delays:
            metrics[f"delay_{size}ms"], metrics[f"delay_p90_{size}ms"] = np.percentile(delays, [50, 90]).tolist()
    return metrics
