"""Benchmarks and reproductions of differentially private training."""

from importlib import import_module
from typing import Any

# Imported on first use, so that accounting and the small commands start without torch.
_HOMES = {
    "Clipper": "clipping.clipper",
    "Key": "privacy.keys",
    "Plan": "privacy.planning",
    "Trainer": "training.trainer",
    "UsageError": "errors",
    "factorize": "privacy.factorizations.factorize",
    "load": "models.saving",
    "plan": "privacy.planning",
    "shard": "training.sharding",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dpbench' has no attribute {name!r}")
    return getattr(import_module(f"dpbench.{_HOMES[name]}"), name)
