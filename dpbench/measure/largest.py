"""Finds the largest batch that fits."""

from collections.abc import Callable

from dpbench.measure.isolation import OutOfMemory

HEADROOM = 0.95  # a peak varies from run to run, and the batch must fit again when it is measured
RESOLUTION = 1.05
MOST_GROWTH = 32


def largest_batch(fullness: Callable[[int], float]) -> int:
    """To within 5%. `fullness` gives the share of the memory that a batch takes, or raises `OutOfMemory`.

    Memory is close to linear in the batch size, so each trial goes where the last two point: far fewer steps than
    bisection takes, and few of them over the limit.
    """
    fits, used, too_many, size = 1, fullness(1), None, 4
    while True:
        try:
            share: float | None = fullness(size)
        except OutOfMemory:
            share = None
        slope = None if share is None else (share - used) / (size - fits)
        if share is not None and share <= HEADROOM:
            fits, used = size, share
        else:
            too_many = size
        least = max(fits + 1, int(fits * RESOLUTION))
        if too_many is not None and too_many <= least:
            return fits
        size = fits + int((HEADROOM - used) / slope * 0.99) if slope and slope > 0 else MOST_GROWTH * fits
        size = min(max(size, least), MOST_GROWTH * fits)
        if too_many is not None and size >= too_many:
            size = max(least, int((fits * too_many) ** 0.5))
