"""Keeps evaluated rows, whose scores carry no noise, apart from training rows."""

import hashlib
import json
import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image

from dpbench.errors import UsageError

# The fraction of the smaller data set that may be duplicates, and a larger one for the first few duplicates.
MAX_SHARED_FRACTION = 0.02
FEW_SHARED_ROWS, FEW_SHARED_FRACTION = 5, 0.05


def hash_texts(texts: Sequence[str]) -> int:
    """Returns a 64-bit content hash that ignores differences in whitespace and in Unicode normalization."""
    return _hash_bytes(json.dumps([" ".join(unicodedata.normalize("NFC", text).split()) for text in texts]).encode())


def hash_image(image: Image.Image) -> int:
    """Returns a 64-bit hash of the full-size pixels, which depend neither on the container nor on `image_size`."""
    return _hash_bytes(b"%d %d " % image.size + image.tobytes())


def _hash_bytes(content: bytes) -> int:
    # Changing these hashes moves rows that earlier runs trained on into the hold-out.
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big")


def select_by_content(row_hashes: np.ndarray, fraction: float) -> np.ndarray:
    """Returns the mask of held-out rows. Each entry depends only on that row's hash."""
    return row_hashes < np.uint64(int(fraction * 2**64))


def select_by_position(row_count: int, fraction: float) -> np.ndarray:
    """Returns the mask of held-out rows that runs started by version 0.1.0 use."""
    order = np.random.PCG64(0).random_raw(row_count).argsort(kind="stable")  # a stream that NumPy keeps stable
    mask = np.zeros(row_count, dtype=bool)
    mask[order[: round(fraction * row_count)]] = True
    return mask


def check_overlap(train_hashes: np.ndarray, eval_hashes: np.ndarray, eval_source: str) -> None:
    """Refuses evaluation data that shares more rows with the training data than chance duplicates explain."""
    ordered = np.sort(train_hashes)
    nearest = ordered[np.searchsorted(ordered, eval_hashes).clip(max=len(ordered) - 1)]
    shared_count = int((nearest == eval_hashes).sum())
    row_count = min(len(train_hashes), len(eval_hashes))
    limit = int(max(MAX_SHARED_FRACTION * row_count, min(FEW_SHARED_ROWS, FEW_SHARED_FRACTION * row_count)))
    if shared_count > limit:
        raise UsageError(
            f"{shared_count} of the {len(eval_hashes)} evaluation rows of '{eval_source}' are also in the training "
            f"data (at most {limit} may be), and scores carry no noise; remove them from the evaluation data, "
            "or use task.holdout=0.1 instead of task.eval_path"
        )
