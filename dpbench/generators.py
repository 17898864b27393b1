"""The global random generators, filled from a key. torch's `manual_seed` alone would keep 32 bits on the CPU."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from dpbench.errors import UsageError
from dpbench.privacy.keys import Key

# The CPU generator's state holds the Mersenne Twister's 624 words, 64 bits wide each, after a 24-byte header.
_TWISTER_WORDS = slice(3, 3 + 624)


def resolve_key(key: object) -> Key:
    """Return the caller's `key`, or a new secret one for None. The error never quotes the value."""
    if key is None:
        return Key()
    if not isinstance(key, Key):
        raise UsageError(f"key must be a dpbench.Key, or None for a secret one, not a {type(key).__name__}")
    return key


def serialize_python_generators() -> bytes:
    """Return the states of `random` and of NumPy's global generator, to detect by comparison that either has drawn."""
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def fill(generator: torch.Generator, key: Key) -> torch.Generator:
    seed, offset, *_ = words = key.words(2 + 624)
    generator.manual_seed(int(seed))
    if generator.device.type == "cuda":
        generator.set_offset(int(offset) // 8 * 4)  # Philox counts in fours; the top bit is room to advance
    else:
        state = generator.get_state()
        state.numpy().view(np.uint64)[_TWISTER_WORDS] = words[2:] >> 32
        generator.set_state(state)
    return generator


@contextmanager
def secret_randomness(key: Key, device: torch.device) -> Iterator[None]:
    """Keys the global generators of torch, NumPy and `random`, then restores the caller's states.

    Masks go by position in the batch. If they were known, removing one example would change the others' gradients.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        for generator in generators:
            fill(generator, key.child(generator.device.type))
        python_seed, numpy_seed = key.child("python").words(8).reshape(2, 4)  # 256 bits each
        random.seed(int.from_bytes(python_seed.tobytes()))
        np.random.seed(numpy_seed.view("<u4"))
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
