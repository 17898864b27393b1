"""Normal variates from a generator that is not cryptographic. Stored runs depend on these exact values.

They give a model its initial weights from `seed`, and repeat the draws made before a format-1 checkpoint.
"""

import math

import numpy as np
import torch
from torch import Tensor

from dpbench.generators import fill
from dpbench.noise.blocks import CACHED_COUNT, run_in_threads
from dpbench.noise.variates import apply_box_muller, convert_to_uniform
from dpbench.privacy.keys import Key

STREAM_LENGTH = 2**20  # values from one generator
TAIL_BITS = 12


def draw_pcg_gaussian(out: Tensor, std: float, key: Key) -> None:
    """Overwrite the flat tensor `out` with N(0, std²) draws, from PCG64 on the CPU and from Philox on a GPU."""
    if out.is_cuda:
        out.normal_(std=std, generator=fill(torch.Generator(out.device), key))
        return
    values = out.numpy()

    def fill_stream(start: int) -> None:
        generator = key.child(start).make_pcg_generator()
        for first in range(start, min(start + STREAM_LENGTH, len(values)), CACHED_COUNT):
            _fill_chunk(values[first : first + CACHED_COUNT], std, generator)

    run_in_threads(fill_stream, range(0, len(values), STREAM_LENGTH))


def _fill_chunk(out: np.ndarray, std: float, generator: np.random.Generator) -> None:
    pair_count = (len(out) + 1) // 2
    words, angle_words = generator.bit_generator.random_raw(pair_count).view(np.uint32).reshape(2, pair_count)
    exponential = -np.log(convert_to_uniform(words, out.dtype))
    tail = np.flatnonzero(words < 2 ** (32 - TAIL_BITS))
    exponential[tail] = TAIL_BITS * math.log(2) + generator.standard_exponential(len(tail))
    apply_box_muller(exponential, angle_words, std, out[:pair_count], out[pair_count:])
