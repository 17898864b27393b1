"""Writing that survives a crash, locks that end with their process, and the folder for secrets."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from dpbench.errors import UsageError

OWNER_ONLY = 0o600


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{token_hex(4)}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        flush(draft)
        draft.replace(path)
        flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Whether the lock was got. Its holder may remove the file, and the owner-only folder that is made for it."""
    while True:
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, OWNER_ONLY)
        except OSError as error:
            raise UsageError(
                f"cannot write in '{path.parent}' ({error.strerror}); make it writable, or, if no earlier run "
                "used it, set checkpoint_dir or XDG_STATE_HOME"
            ) from error
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB * (not wait))
            except BlockingIOError:
                break
            if os.fstat(descriptor).st_nlink:
                yield True
                return
        finally:
            os.close(descriptor)
    yield False


def state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "dpbench"
