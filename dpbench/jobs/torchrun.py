"""`job=train` in the processes that torchrun starts. The first decides what is run, and the others follow it."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dpbench.jobs.mechanism import choose_device
from dpbench.jobs.train import train
from dpbench.settings import Settings
from dpbench.training.ranks import from_first

PATIENCE = timedelta(hours=12)  # the first rank reads all the data before it joins; torchrun ends a run that fails


def take_part(settings: Settings, paths: tuple[Path, Path] | None = None) -> dict[str, Any] | None:
    """The first rank gives the `paths` of the model and the checkpoint, unless there is nothing to run."""
    device = str(choose_device(settings.device))
    dist.init_process_group("nccl" if device.startswith("cuda") else "gloo", timeout=PATIENCE)
    settings, paths = from_first((settings, paths))
    result = train(replace(settings, device=device), *paths) if paths else None
    dist.destroy_process_group()
    return result
