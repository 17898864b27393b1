"""`job=factorize`: a factorization's sensitivity and error, and the time that it takes to find them."""

import time
from collections.abc import Callable
from dataclasses import asdict
from statistics import median
from typing import Any

from dpbench.machine import peak_resident_bytes
from dpbench.peers import jax_privacy
from dpbench.privacy.factorizations.factorize import Factorization, factorize
from dpbench.settings import Settings

TIMING_S, MOST_REPEATS = 3.0, 5
NO_RELEASE = "none: a factorization uses no data"


def run(settings: Settings) -> dict[str, Any]:
    options = {name: value for name, value in asdict(settings.noise).items() if value is not None}
    options = {name: value for name, value in options.items() if name not in ("sampler", "regenerate", "reading")}

    def compute() -> Factorization:
        found = factorize(**options, steps=settings.steps or 0, schedule=settings.optimizer.schedule or "constant")
        _ = found.error
        return found

    found, seconds = _timed(compute)
    memory = peak_resident_bytes()
    metrics: dict[str, Any] = {
        "bands": found.bands,
        "buffers": found.strategy.buffers,
        "separation": found.pattern.separation,
        "participations": found.pattern.participations,
        "lower_bound": found.lower_bound,
    }
    if settings.engine == "dpbench":
        metrics |= _figures(found, seconds) | {"gap": found.gap, "peak_memory_bytes": memory}
    else:
        solve = jax_privacy.solver(found)
        start = time.perf_counter()
        peer = solve()
        peer_s = time.perf_counter() - start
        seconds += _timed(compute)[1]  # before the peer and after it, so that both meet the same load
        leads = {"": median(seconds), "_min": max(seconds), "_max": min(seconds)}
        metrics |= _figures(peer, [peer_s]) | {f"dpbench_lead{name}": peer_s / own for name, own in leads.items()}
        metrics["dpbench"] = _figures(found, seconds)
    return {"metrics": metrics, "privacy": {"epsilon": None, "delta": None, "accountant": NO_RELEASE}}


def _timed(compute: Callable[[], Factorization]) -> tuple[Factorization, list[float]]:
    seconds: list[float] = []
    while True:
        start = time.perf_counter()
        found = compute()
        seconds.append(time.perf_counter() - start)
        if sum(seconds) > TIMING_S or len(seconds) == MOST_REPEATS:
            return found, seconds
        del found  # or the next one's peak memory would count it


def _figures(found: Factorization, seconds: list[float]) -> dict[str, Any]:
    return {
        "sensitivity": found.sensitivity,
        "sensitivity_is_exact": found.sensitivity_is_exact,
        "error": found.error,
        "setup_s": median(seconds),
        "setup_samples_s": seconds,
    }
