"""The secret behind every random choice that the guarantee rests on."""

import hashlib
import secrets

import numpy as np

from dpbench.errors import UsageError


class Key:
    """256 bits from the operating system. Passing `secret` makes a run repeatable, and so not private."""

    def __init__(self, secret: bytes | None = None) -> None:
        if not isinstance(secret, bytes | bytearray | None):
            raise UsageError(f"a Key's secret must be bytes, not {type(secret).__name__}; Key() draws a private one")
        self._secret = secrets.token_bytes(32) if secret is None else secret

    def __repr__(self) -> str:
        return "Key(<secret>)"

    def reveal(self) -> bytes:
        """For a checkpoint, and nothing else."""
        return self._secret

    def child(self, *labels: str | int) -> "Key":
        """A key that reveals nothing about this one or about children with other labels."""
        label = "/".join(map(str, labels)).encode()
        return Key(hashlib.blake2b(label, key=hashlib.blake2b(self._secret).digest(), digest_size=32).digest())

    def words(self, count: int) -> np.ndarray:
        """`count` 64-bit words for filling a generator's state."""
        return np.frombuffer(hashlib.shake_256(self._secret).digest(8 * count), dtype="<u8")

    def make_pcg_generator(self) -> np.random.Generator:
        """Not cryptographic: for initial weights, and for what a format-1 checkpoint has already drawn."""
        return np.random.Generator(np.random.PCG64DXSM(np.random.SeedSequence(self.words(4), pool_size=8)))
