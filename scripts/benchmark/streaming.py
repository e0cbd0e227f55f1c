"""Feeds a stream for an hour, and prints its time per chunk and the process's memory at the start and at the end.

Run `python scripts/benchmark/streaming.py CHECKPOINT DATA`. The recordings of DATA are repeated as needed.
"""

import argparse
import itertools
import resource
import time

import numpy as np

import seqtrain
from seqtrain.data.corpus import read_corpus
from seqtrain.decoding.recognition_stream import RecognitionStream

_MEASURED_SHARE = 12  # the first and the last twelfth


def _measure(stream: RecognitionStream, chunks: np.ndarray, count: int) -> list[str]:
    stretches = []
    for start in range(0, count, count // _MEASURED_SHARE)[:_MEASURED_SHARE]:
        clock = [time.process_time()]
        for number in range(start, start + count // _MEASURED_SHARE):
            stream.feed(chunks[number % len(chunks)])
            clock.append(time.process_time())
        median, worst = 1000 * np.percentile(np.diff(clock), [50, 99])
        mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        stretches.append([f"{median:.1f} ms", f"{worst:.1f} ms", f"{mebibytes:.0f} MiB"])
    return list(itertools.chain(*zip(stretches[0], stretches[-1], strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--chunk-ms", type=int, default=320)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    stream = seqtrain.load(arguments.checkpoint, device=arguments.device).stream(chunk_ms=arguments.chunk_ms)
    samples = np.concatenate([item.read(stream.sample_rate) for item in read_corpus(arguments.data, need_text=False)])
    size = stream.sample_rate * stream.chunk_ms // 1000
    chunks = samples[: len(samples) // size * size].reshape(-1, size)
    cells = _measure(stream, chunks, max(_MEASURED_SHARE, round(arguments.minutes * 60_000 / stream.chunk_ms)))
    headings = [f"{name}, {end}" for name in ("Median", "99th percentile", "Peak memory") for end in ("start", "end")]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|\n| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
