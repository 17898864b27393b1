"""The stream cipher, the samplers' distributions and the noise's variates. The Triton kernel must match the CPU."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dpbench.noise import variates
from dpbench.noise.blocks import CACHED_COUNT
from dpbench.privacy import cipher
from dpbench.privacy.keys import Key

KEY = Key(b"cipher")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DRAWS = {"normal": variates.draw_gaussian, "exponential": variates.draw_exponential, "uniform": variates.draw_uniform}
REFERENCES = {"normal": stats.norm, "exponential": stats.expon, "uniform": stats.uniform}


def draw_on_cpu(distribution, count, scale=1.0, dtype=torch.float32, key=KEY):
    out = torch.full((count,), torch.nan, dtype=dtype)
    DRAWS[distribution](out, scale, key)
    return out


def test_keystream_matches_rfc_8439():
    """The test vectors 1 and 2 of appendix A.1: blocks 0 and 1 under a zero key and nonce."""
    words = cipher.read_words(bytes(32), 0, 0, 32).tobytes()
    assert words[:16].hex() == "76b8e0ada0f13d90405d6ae55386bd28"
    assert words[64:80].hex() == "9f07e7be5551387a98ba977c732d080d"


@given(st.integers(0, 100), st.integers(0, 100), st.integers(0, 3))
def test_keystream_can_be_read_from_any_offset(start, count, stream):
    cipher_key = cipher.derive_cipher_key(KEY)
    expected = cipher.read_words(cipher_key, stream, 0, 200)[start : start + count]
    assert np.array_equal(cipher.read_words(cipher_key, stream, start, count), expected)


@pytest.mark.parametrize("bound", [1, 7, 2**28 - 2**23, 3 * 2**62])
def test_integers_are_uniform_when_many_words_are_rejected(bound):
    integers = cipher.draw_integers(KEY, bound, 70_000)
    bin_count = min(bound, 31)
    counts = np.histogram(integers.astype(float), bin_count, (0, float(bound)))[0]
    assert integers.max() < bound
    assert bin_count == 1 or stats.chisquare(counts).pvalue > 0.01


def test_permutations_are_uniform():
    counts = Counter(tuple(cipher.draw_permutation(KEY.child(index), 4)) for index in range(2400))
    assert len(counts) == 24 and stats.chisquare(list(counts.values())).pvalue > 0.01


@pytest.mark.parametrize("tail_bits", [2, variates.TAIL_BITS])
@pytest.mark.parametrize("distribution", DRAWS)
def test_variates_follow_their_distribution(distribution, tail_bits, monkeypatch):
    """With 2 tail bits, a quarter of the words are replaced, some of them many times."""
    monkeypatch.setattr(variates, "TAIL_BITS", tail_bits)
    values = draw_on_cpu(distribution, 40_001, 3.0).numpy()
    assert stats.kstest(values, REFERENCES[distribution](scale=3).cdf).pvalue > 0.01


def test_gaussian_chunks_and_pairs_are_independent_for_any_thread_count():
    thread_count, draws = torch.get_num_threads(), []
    for count in (1, 2, thread_count):
        torch.set_num_threads(count)
        draws.append(draw_on_cpu("normal", 4 * CACHED_COUNT))
    assert torch.equal(draws[0], draws[1])
    for statistic in (draws[0], draws[0].square()):  # a pair shares its radius
        assert (statistic.view(4, -1).corrcoef() - torch.eye(4)).abs().max() < 0.012


def test_gaussian_tail_frequencies_match():
    draws = draw_on_cpu("normal", 2**24 + 1).abs()
    for threshold in (3, 4, 4.6, 4.9):  # the radius is drawn again from 4.71 on
        expected = len(draws) * 2 * stats.norm.sf(threshold)
        assert abs((draws > threshold).sum() - expected) < 4 * expected**0.5


def test_gaussian_tail_has_no_end(monkeypatch):
    """A keystream that is zero in 50 streams stands for an event of probability 2⁻⁷⁸⁴."""

    def read_words(cipher_key, stream, start, count):
        return np.full(count, 0 if stream < 50 else 2**31, dtype="<u4")

    monkeypatch.setattr(variates, "read_words", read_words)
    assert draw_on_cpu("normal", 1).item() == pytest.approx((2 * 785 * np.log(2)) ** 0.5, rel=1e-6)


@pytest.mark.parametrize(
    ("distribution", "count", "tail_bits", "dtype"),
    [
        ("uniform", 2100, 16, torch.float64),  # which holds every bit of the keystream
        ("normal", 4133, 16, torch.float32),
        ("normal", 5, 16, torch.float32),
        ("normal", 2000, 2, torch.float64),
        ("exponential", 2000, 2, torch.float32),
    ],
)
def test_triton_kernel_matches_cryptography(distribution, count, tail_bits, dtype, monkeypatch):
    chacha = pytest.importorskip("dpbench.noise.chacha")
    monkeypatch.setattr(variates, "TAIL_BITS", tail_bits)
    word_count = min(count, 16 * -(-count // 32)) if distribution == "normal" else count
    buffer = torch.full((count + 64,), torch.nan, dtype=dtype, device=DEVICE)
    chacha.fill_variates(buffer[:count], distribution, word_count, 0.7, cipher.derive_cipher_key(KEY), tail_bits)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-13
    expected = draw_on_cpu(distribution, count, 0.7, dtype)
    torch.testing.assert_close(buffer[:count].cpu(), expected, rtol=tolerance, atol=tolerance)
    assert buffer[count:].isnan().all()


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("distribution", DRAWS)
def test_gpu_draws_match_the_cpu_on_a_long_vector(distribution):
    out = torch.empty(2**24 + 3, device=DEVICE)
    DRAWS[distribution](out, 2.0, KEY)
    # A radius near zero is the square root of a small logarithm, which magnifies its rounding.
    torch.testing.assert_close(out.cpu(), draw_on_cpu(distribution, len(out), 2.0), rtol=1e-5, atol=1e-4)
