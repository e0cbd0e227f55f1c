import io
import random

import numpy as np
import pytest

from seqtrain.data.errors import InputError
from seqtrain.data.resampling import resample
from seqtrain.data.resampling_stream import ResamplingStream
from seqtrain.data.samples import arriving_samples
from tests.models.tiny import random_pieces


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(3)


@pytest.mark.parametrize("pipe", [io.BytesIO, Trickle])
@pytest.mark.parametrize("count", [0, 1, 2, 101])
@pytest.mark.parametrize("cut_off", [b"", b"\x01"])
def test_raw_samples_survive_any_cut_between_bytes(pipe, count, cut_off):
    values = np.linspace(-32768, 32767, count).astype("<i2")
    pieces = list(arriving_samples(pipe(values.tobytes() + cut_off), 8000))
    assert [sample * 32768 for piece in pieces for sample in piece] == values.tolist()


def test_a_file_with_a_header_is_not_taken_for_samples():
    with pytest.raises(InputError, match=r"not raw samples.*-ar 8000"):
        next(arriving_samples(io.BytesIO(b"RIFF\0\0\0\0WAVE"), 8000))


@pytest.mark.parametrize(
    ("source", "target"), [(8000, 8000), (8000, 16000), (48000, 8000), (44100, 16000), (11025, 16000)]
)
@pytest.mark.parametrize("length", [0, 1, 30, 9001])
def test_a_stream_is_resampled_as_the_whole_is(source, target, length):
    samples = np.random.default_rng(0).uniform(-1, 1, length).astype(np.float32)
    stream = ResamplingStream(source, target)
    pieces = [stream.feed(piece) for piece in random_pieces(samples, random.Random(length))]
    rest = stream.finish()
    assert len(rest) <= target / 1000
    np.testing.assert_allclose(np.concatenate([*pieces, rest]), resample(samples, source, target), atol=1e-6, rtol=0)
