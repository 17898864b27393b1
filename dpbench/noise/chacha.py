"""ChaCha20 as a Triton kernel, for the variates that `variates.py` defines. Imported only for tensors on a GPU."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dpbench.privacy.cipher import BLOCK_WORDS

BLOCKS_PER_PROGRAM = 128  # of the cipher: one for each thread
LN_2, ANGLE_STEP, WORD_STEP = tl.constexpr(math.log(2)), tl.constexpr(math.pi * 2**-31), tl.constexpr(2.0**-32)


@triton.jit
def _rotate_left(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (word << BITS) | (word >> (32 - BITS))


@triton.jit
def _apply_quarter_round(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    a += b
    d = _rotate_left(d ^ a, 16)
    c += d
    b = _rotate_left(b ^ c, 12)
    a += b
    d = _rotate_left(d ^ a, 8)
    c += d
    b = _rotate_left(b ^ c, 7)
    return a, b, c, d


@triton.jit
def _join_column(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Return [..., 2, 2], which flattens to the order of the arguments."""
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def _generate_words(key_ptr: tl.tensor, blocks: tl.tensor, stream: tl.tensor) -> tl.tensor:
    """Return the keystream [n, 16] of the 64-bit block counters `blocks` [n], under the nonce `stream`."""
    zero = tl.zeros(blocks.shape, tl.uint32)
    s0, s1, s2, s3 = zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574
    s4, s5, s6, s7 = (
        zero + tl.load(key_ptr).to(tl.uint32),
        zero + tl.load(key_ptr + 1).to(tl.uint32),
        zero + tl.load(key_ptr + 2).to(tl.uint32),
        zero + tl.load(key_ptr + 3).to(tl.uint32),
    )
    s8, s9, s10, s11 = (
        zero + tl.load(key_ptr + 4).to(tl.uint32),
        zero + tl.load(key_ptr + 5).to(tl.uint32),
        zero + tl.load(key_ptr + 6).to(tl.uint32),
        zero + tl.load(key_ptr + 7).to(tl.uint32),
    )
    s12, s13, s14, s15 = blocks.to(tl.uint32), (blocks >> 32).to(tl.uint32), zero + stream, zero
    x0, x1, x2, x3, x4, x5, x6, x7 = s0, s1, s2, s3, s4, s5, s6, s7
    x8, x9, x10, x11, x12, x13, x14, x15 = s8, s9, s10, s11, s12, s13, s14, s15
    for _ in range(10):
        x0, x4, x8, x12 = _apply_quarter_round(x0, x4, x8, x12)
        x1, x5, x9, x13 = _apply_quarter_round(x1, x5, x9, x13)
        x2, x6, x10, x14 = _apply_quarter_round(x2, x6, x10, x14)
        x3, x7, x11, x15 = _apply_quarter_round(x3, x7, x11, x15)
        x0, x5, x10, x15 = _apply_quarter_round(x0, x5, x10, x15)
        x1, x6, x11, x12 = _apply_quarter_round(x1, x6, x11, x12)
        x2, x7, x8, x13 = _apply_quarter_round(x2, x7, x8, x13)
        x3, x4, x9, x14 = _apply_quarter_round(x3, x4, x9, x14)
    words = _join_column(
        _join_column(x0 + s0, x4 + s4, x8 + s8, x12 + s12),
        _join_column(x1 + s1, x5 + s5, x9 + s9, x13 + s13),
        _join_column(x2 + s2, x6 + s6, x10 + s10, x14 + s14),
        _join_column(x3 + s3, x7 + s7, x11 + s11, x15 + s15),
    )
    return tl.reshape(words, (blocks.shape[0], 16))


@triton.jit
def _variates_kernel(
    out_ptr: tl.tensor,
    key_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    word_count: tl.tensor,
    value_count: tl.tensor,
    DISTRIBUTION: tl.constexpr,
    TAIL_BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    scale = tl.load(scale_ptr)
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    indices = blocks[:, None] * 16 + tl.arange(0, 16)[None, :]
    stream = tl.zeros((), tl.uint32)
    words = _generate_words(key_ptr, blocks, stream)
    if DISTRIBUTION == "uniform":
        values = (words.to(dtype) + 0.5) * WORD_STEP * scale
    else:
        tail_stream, levels = stream + 2, tl.zeros_like(words)
        while tl.min(words >> (32 - TAIL_BITS)) == 0:
            in_tail = (words >> (32 - TAIL_BITS)) == 0
            words = tl.where(in_tail, _generate_words(key_ptr, blocks, tail_stream), words)
            levels += in_tail.to(tl.uint32)
            tail_stream += 1
        exponential = levels.to(dtype) * TAIL_BITS * LN_2 - tl.log((words.to(dtype) + 0.5) * WORD_STEP)
        if DISTRIBUTION == "exponential":
            values = exponential * scale
        else:
            radius = tl.sqrt(2 * exponential) * scale
            angle = _generate_words(key_ptr, blocks, stream + 1).to(tl.int32).to(dtype) * ANGLE_STEP
            values = radius * tl.cos(angle)
            tl.store(out_ptr + word_count + indices, radius * tl.sin(angle), word_count + indices < value_count)
    tl.store(out_ptr + indices, values, indices < word_count)


def fill_variates(
    out: Tensor, distribution: str, word_count: int, scale: float, cipher_key: bytes, tail_bits: int
) -> None:
    """Overwrite the flat tensor `out`, without making the host wait."""
    key = torch.frombuffer(bytearray(cipher_key), dtype=torch.int32).to(out.device, non_blocking=True)
    grid = (triton.cdiv(word_count, BLOCKS_PER_PROGRAM * BLOCK_WORDS),)
    with torch.cuda.device_of(out):
        _variates_kernel[grid](
            out, key, out.new_full((1,), scale), word_count, len(out), distribution, tail_bits, BLOCKS_PER_PROGRAM
        )
