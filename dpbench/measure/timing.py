"""Times steps in turns, so that all of them meet the same load."""

import time
from collections.abc import Callable, Sequence
from itertools import count
from statistics import median
from typing import Any

import torch

from dpbench.kernels import fast_kernels
from dpbench.measure import gpu

# Unless the number of steps is given, timing goes on for this long, within these numbers of steps.
TIMING_S, LEAST_STEPS, MOST_STEPS = 5.0, 3, 30
ENERGY_S = 1.0


def seconds_of(run: Callable[[], Any], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


def joules_of(run: Callable[[], Any], device: torch.device) -> float | None:
    """Over a stretch of runs, because a GPU's counter advances only about ten times a second."""
    if (before := gpu.energy_joules(device)) is None:
        return None
    seconds = [seconds_of(run, device)]
    while sum(seconds) < ENERGY_S:
        seconds.append(seconds_of(run, device))
    after = gpu.energy_joules(device)
    return None if after is None else (after - before) / len(seconds)


def in_turns(runs: Sequence[Callable[[], Any]], device: torch.device, steps: int | None) -> list[list[float]]:
    for run in runs:  # warm-up, at the real shapes
        run()
    turns: list[tuple[Callable[[], Any], list[float]]] = [(run, []) for run in runs]
    start = time.perf_counter()
    for taken in count(1):
        for run, samples in turns if taken % 2 else reversed(turns):
            samples.append(seconds_of(run, device))
        long_enough = taken >= LEAST_STEPS and time.perf_counter() - start > TIMING_S
        if taken == (steps or MOST_STEPS) or (long_enough and not steps):
            break
    return [samples for _, samples in turns]


def throughput(seconds: list[float], batch_size: int) -> dict[str, Any]:
    return {
        "examples_per_s": batch_size / median(seconds),
        "examples_per_s_min": batch_size / max(seconds),
        "examples_per_s_max": batch_size / min(seconds),
        "step_s": median(seconds),
        "step_samples_s": seconds,
    }


def speed_ratio(name: str, samples: list[float], baseline: list[float]) -> dict[str, float]:
    """How many times as fast as `baseline`, turn by turn."""
    ratios = [other / own for own, other in zip(samples, baseline)]
    return {name: median(ratios), f"{name}_min": min(ratios), f"{name}_max": max(ratios)}


def product_flops_per_s(device: torch.device, precision: str) -> float:
    """The machine's best rate on one large matrix product."""
    side = 1024 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    with fast_kernels(device):
        return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix, device) for _ in range(20))
