"""Turns settings into the device, the clipper and the plan's arguments, for every job that takes steps."""

import os
from typing import Any

import torch

from dpbench.clipping.clipper import Clipper
from dpbench.clipping.unclipped import Unclipped
from dpbench.errors import UsageError
from dpbench.jobs.devices import get_world_size
from dpbench.settings import Settings


def choose_device(name: str) -> torch.device:
    """Under torchrun, each rank takes the GPU of its `LOCAL_RANK`, and opens no context on another."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if get_world_size() > 1:
        index = int(os.environ["LOCAL_RANK"])
        if index >= gpu_count:
            raise UsageError(f"LOCAL_RANK={index}, but torch sees {gpu_count} GPUs; lower --nproc-per-node")
    else:
        index = int(name.partition(":")[2] or 0)
        if index >= gpu_count:
            raise UsageError(f"device={name}, but torch sees {gpu_count} GPUs; try device=cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def make_summer(settings: Settings, model: torch.nn.Module) -> Clipper | Unclipped:
    clipping, max_norm = settings.clipping, settings.privacy.max_norm
    if clipping.method == "none":
        return Unclipped(model)
    assert max_norm and clipping.function
    return Clipper(model, max_norm, clipping.method, clipping.function, clipping.per_layer)


def noise_options(settings: Settings) -> dict[str, Any]:
    """The arguments of `plan` that shape the noise."""
    noise = settings.noise
    names = ("bands", "buffers", "regenerate", "momentum", "decay", "released", "reading")
    return {"noise": noise.kind} | {name: value for name in names if (value := getattr(noise, name)) is not None}


def plan_options(settings: Settings) -> dict[str, Any]:
    """Those, with the budget and the sampler."""
    budget = {name: getattr(settings.privacy, name) for name in ("epsilon", "delta", "noise_multiplier")}
    return noise_options(settings) | budget | {"sampler": settings.noise.sampler}
