"""Random words from the ChaCha20 stream cipher, and the discrete distributions that the samplers need."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

from dpbench.privacy.keys import Key

BLOCK_WORDS = 16  # 32-bit words in one block of the cipher
MAX_NARROW_BOUND = 2**28  # up to here, a 32-bit word is rejected at most once in 16 draws


def derive_cipher_key(key: Key) -> bytes:
    return key.child("chacha20").words(4).tobytes()


def read_words(cipher_key: bytes, stream: int, start: int, count: int) -> np.ndarray:
    """Return the 32-bit words `start:start + count` of a keystream. `stream` is the cipher's 64-bit nonce."""
    block, skipped = divmod(start, BLOCK_WORDS)
    counter_and_nonce = block.to_bytes(8, "little") + stream.to_bytes(8, "little")
    words = np.empty(skipped + count, dtype="<u4")
    encryptor = Cipher(ChaCha20(cipher_key, counter_and_nonce), mode=None).encryptor()
    encryptor.update_into(bytes(words.nbytes), words.view(np.uint8).data)
    return words[skipped:]


def draw_integers(key: Key, bound: int, count: int) -> np.ndarray:
    """Return `count` integers that are exactly uniform on 0 to `bound` − 1, by rejection."""
    cipher_key, dtype = derive_cipher_key(key), np.dtype("<u4" if bound <= MAX_NARROW_BOUND else "<u8")
    bucket_size = np.iinfo(dtype).max // bound

    def draw_candidates(stream: int, candidate_count: int) -> np.ndarray:
        return read_words(cipher_key, stream, 0, candidate_count * dtype.itemsize // 4).view(dtype) // bucket_size

    integers, stream = draw_candidates(0, count), 0
    rejected = np.flatnonzero(integers >= bound)
    while len(rejected):
        stream += 1
        integers[rejected] = draw_candidates(stream, len(rejected))
        rejected = rejected[integers[rejected] >= bound]
    return integers


def draw_permutation(key: Key, count: int) -> np.ndarray:
    """Return an exactly uniform permutation: the order of `count` random 64-bit numbers that are all distinct."""
    cipher_key, stream = derive_cipher_key(key), 0
    while True:
        sort_keys = read_words(cipher_key, stream, 0, 2 * count).view("<u8")
        order = sort_keys.argsort()
        if np.diff(sort_keys[order]).all():
            return order
        stream += 1
