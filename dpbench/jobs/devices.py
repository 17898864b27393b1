"""Shares out the devices among the cells that a launcher runs side by side."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle

from dpbench.files import locked, state_dir
from dpbench.measure.isolation import isolated
from dpbench.settings import Settings

POLL_S = 0.2
TIMED = ("speed", "factorize")


def get_world_size() -> int:
    """The number of processes that torchrun started for this run, or 1 without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def gpu_ids() -> list[str]:
    """By identity, since a scheduler shows each job its own GPU as the first."""
    import torch

    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


@contextmanager
def own_device(settings: Settings) -> Iterator[Settings]:
    """Waits for a GPU that no other cell has. A cell that is timed on the CPU waits for that."""
    wants_gpu = settings.device != "cpu" and settings.job not in ("factorize", "lmo")
    gpus = {f"cuda:{index}": name for index, name in enumerate(isolated(f"{__name__}:gpu_ids") if wants_gpu else [])}
    devices = {device: name for device, name in gpus.items() if settings.device in ("auto", "cuda", device)}
    if not devices and settings.job not in TIMED:
        yield settings
        return
    for device, name in cycle((devices or {settings.device: platform.node()}).items()):
        with locked(state_dir() / "devices" / name, wait=False) as free:
            if free:
                yield replace(settings, device=device)
                return
        time.sleep(POLL_S)
