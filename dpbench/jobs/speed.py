"""`job=speed`: time, memory and FLOPs of the training step, beside those of the same step without privacy."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dpbench.measure.isolation import OutOfMemory
from dpbench.measure.largest import largest_batch
from dpbench.settings import Settings

RETREAT = 0.9
PASSES = "dpbench.jobs.passes"
NO_RELEASE = "none: a speed run repeats fixed batches and keeps no model"


def speed(settings: Settings, apart: Callable[..., Any]) -> dict[str, Any]:
    """`apart` calls a function in a fresh process."""
    if settings.batch_size == "max":
        # A batch of any size fits in pieces, so the question is how much fits in one.
        whole = replace(settings, micro_batch_tokens=0)
        size = largest_batch(lambda size: apart(f"{PASSES}:fullness", replace(whole, batch_size=size)))
        metrics = _at_most(whole, size, apart)
    elif settings.engine == "dpbench":
        metrics = _own(settings, apart)
    else:
        metrics = apart(f"{PASSES}:peer_memory", settings) | apart(f"{PASSES}:peer_timing", settings)
    privacy = dict.fromkeys(("epsilon", "delta", "neighbouring_relation"))
    return {"metrics": metrics, "privacy": privacy | {"sampler": "fixed batches", "accountant": NO_RELEASE}}


def _at_most(settings: Settings, size: int, apart: Callable[..., Any]) -> dict[str, Any]:
    """A peak varies from run to run, so a batch that fitted in the search may not fit now."""
    while size > 1:
        with suppress(OutOfMemory):
            return _own(replace(settings, batch_size=size), apart)
        size = int(size * RETREAT)
    return _own(replace(settings, batch_size=1), apart)


def _own(settings: Settings, apart: Callable[..., Any]) -> dict[str, Any]:
    private = settings.clipping.method != "none"
    metrics = apart(f"{PASSES}:memory", settings, private) | apart(f"{PASSES}:timing", settings)
    metrics["peak_share"] = metrics["flops"] / metrics["step_s"] / metrics["product_flops_per_s"]
    if private:
        metrics["nonprivate"] |= apart(f"{PASSES}:memory", settings, False)
        if metrics["peak_memory_bytes"]:
            metrics["memory_ratio"] = metrics["peak_memory_bytes"] / metrics["nonprivate"]["peak_memory_bytes"]
    return metrics
