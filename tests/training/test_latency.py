import pytest

from seqtrain.training.latency import latencies


@pytest.mark.parametrize("k", [1, 3, 7])
def test_wait_k_lags_by_k(k):
    delays = [min(k + written, 7) for written in range(7)]
    assert latencies(delays, 7, 7) == pytest.approx({"al": k, "laal": k, "dal": k, "ap": sum(delays) / 49})


def test_a_translation_longer_than_its_reference_flatters_only_al():
    # The pace is 2 source words a word by the reference, and 0.8 by the translation. AL ends at the fourth word.
    expected = {"al": (1 - 1 - 1 - 2) / 4, "laal": (1 + 0.2 + 1.4 + 1.6) / 4, "dal": (1 + 1 + 1.4 + 1.6 + 1.6) / 5}
    assert latencies([1, 1, 3, 4, 4], 4, 2) == pytest.approx(expected | {"ap": 13 / 8})
