"""Normal, exponential and uniform variates from ChaCha20. A GPU computes the same values, up to rounding.

Variate j takes word j of stream 0. A normal pair also takes its angle from word j of stream 1. A word whose top
TAIL_BITS are zero is replaced by word j of stream 2, then of stream 3, and so on. The exponential distribution has no
memory, so each replacement adds TAIL_BITS · ln 2, and the tails have no end.
"""

import math
from importlib import import_module

import numpy as np
from torch import Tensor

from dpbench.noise.blocks import CACHED_COUNT, run_in_threads
from dpbench.privacy.cipher import BLOCK_WORDS, derive_cipher_key, read_words
from dpbench.privacy.keys import Key

TAIL_BITS = 16
MAIN_STREAM, ANGLE_STREAM, FIRST_TAIL_STREAM = 0, 1, 2


def draw_gaussian(out: Tensor, std: float, key: Key) -> None:
    """Overwrite the flat float32 or float64 tensor `out` with N(0, std²) draws that `key` determines."""
    if std == 0:
        out.zero_()
        return
    # The first `pair_count` values are the pairs' cosine terms, and the others their sine terms.
    pair_count = min(len(out), BLOCK_WORDS * math.ceil(len(out) / (2 * BLOCK_WORDS)))
    _draw_variates(out, "normal", pair_count, std, key)


def draw_exponential(out: Tensor, mean: float, key: Key) -> None:
    _draw_variates(out, "exponential", len(out), mean, key)


def draw_uniform(out: Tensor, width: float, key: Key) -> None:
    """Overwrite `out` with draws between 0 and `width`."""
    _draw_variates(out, "uniform", len(out), width, key)


def _draw_variates(out: Tensor, distribution: str, word_count: int, scale: float, key: Key) -> None:
    cipher_key = derive_cipher_key(key)
    if out.is_cuda:  # Triton comes only with torch's CUDA builds
        import_module("dpbench.noise.chacha").fill_variates(out, distribution, word_count, scale, cipher_key, TAIL_BITS)
        return
    values = out.numpy()

    def fill_chunk(start: int) -> None:
        stop = min(start + CACHED_COUNT, word_count)
        words = read_words(cipher_key, MAIN_STREAM, start, stop - start)
        if distribution == "uniform":
            np.multiply(convert_to_uniform(words, values.dtype), scale, out=values[start:stop])
            return
        exponential = -np.log(convert_to_uniform(words, values.dtype))
        for index in np.flatnonzero(words < 2 ** (32 - TAIL_BITS)).tolist():
            exponential[index] = _draw_tail(cipher_key, start + index)
        if distribution == "exponential":
            np.multiply(exponential, scale, out=values[start:stop])
            return
        angle_words = read_words(cipher_key, ANGLE_STREAM, start, stop - start)
        sines = values[word_count + start : word_count + stop]
        apply_box_muller(exponential, angle_words, scale, values[start:stop], sines)

    run_in_threads(fill_chunk, range(0, word_count, CACHED_COUNT))


def _draw_tail(cipher_key: bytes, index: int) -> float:
    """Return the exponential variate at `index`, whose first word was in the tail."""
    level = 0
    while (word := int(read_words(cipher_key, FIRST_TAIL_STREAM + level, index, 1)[0])) < 2 ** (32 - TAIL_BITS):
        level += 1
    return (level + 1) * TAIL_BITS * math.log(2) - math.log((word + 0.5) * 2**-32)


def convert_to_uniform(words: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (words.astype(dtype) + 0.5) * 2**-32


def apply_box_muller(
    exponential: np.ndarray, angle_words: np.ndarray, std: float, cosines: np.ndarray, sines: np.ndarray
) -> None:
    """Write each normal pair to `cosines` and to `sines`, which may be shorter."""
    radius = np.sqrt(2 * exponential) * float(std)
    angle = angle_words.view(np.int32).astype(cosines.dtype) * (math.pi * 2**-31)
    np.multiply(radius, np.cos(angle), out=cosines)
    np.multiply(radius[: len(sines)], np.sin(angle)[: len(sines)], out=sines)
