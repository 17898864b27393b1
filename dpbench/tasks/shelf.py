"""A user's rows, kept on disk so that memory does not grow with them."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from dpbench.errors import UsageError
from dpbench.tasks.examples import Examples, Stretch

CHUNK = 128  # rows


class Shelf:
    """A copy in a file without a name: it ends with the process, and an edit of the original cannot reach a run."""

    def __init__(self, rows: Iterable[tuple[Any, ...]]) -> None:
        self._ends, digest = array("q", [0]), hashlib.sha256()
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close)  # type: ignore[attr-defined]
            for row in rows:
                digest.update(stored := pickle.dumps(row, protocol=5))
                self._ends.append(self._ends[-1] + self._file.write(stored))
            self._file.flush()
        except OSError as error:
            raise UsageError(f"cannot copy the data to a temporary file ({error.strerror}); set TMPDIR") from error
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, place: int) -> tuple[Any, ...]:
        start, end = self._ends[place : place + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


@dataclass(frozen=True)
class Rows:
    """What a task reads of a `datasets` table. `columns` turn a stored row into each column's value."""

    shelf: Shelf
    places: np.ndarray
    columns: dict[str, Callable[[tuple[Any, ...]], Any]]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, column: str) -> list[Any]:
        return [self.columns[column](self.shelf[place]) for place in self.places.tolist()]

    def select(self, indices: Sequence[int] | np.ndarray) -> "Rows":
        return replace(self, places=self.places[np.asarray(indices, dtype=np.int64)])


class Shelved:
    """Examples that are encoded when they are drawn. Each is encoded once beforehand, for its length."""

    def __init__(self, rows: Rows, encode: Callable[[Rows], Examples]) -> None:
        self._rows, self._encode = rows, encode
        chunks = (range(start, min(start + CHUNK, len(rows))) for start in range(0, len(rows), CHUNK))
        self.lengths = np.concatenate([encode(rows.select(chunk)).lengths for chunk in chunks])
        self._longest = self.lengths.argmax()

    def collate(self, indices: np.ndarray, stretch: Stretch = int) -> dict[str, Tensor]:
        # The longest example is encoded too, and not served, since it sets how far a batch may stretch.
        encoded = indices if stretch is int else np.append(indices, self._longest)
        return self._encode(self._rows.select(encoded)).collate(np.arange(len(indices)), stretch)
