"""Fills a long vector on the CPU in chunks whose values do not depend on the number of threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

CACHED_COUNT = 2**17  # numbers that fit the cache


def run_in_threads(fill_chunk: Callable[[int], None], starts: range) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill_chunk, starts))
