"""`job=count`: how many of a model's parameters a tuning trains. The model is built without weights."""

from dataclasses import replace
from typing import Any

import torch

from dpbench.errors import UsageError
from dpbench.jobs.workload import Workload, count_parameters
from dpbench.settings import Settings

NO_RELEASE = "none: counting uses no data"


def run(settings: Settings) -> dict[str, Any]:
    workload = Workload(replace(settings, device="cpu", model=replace(settings.model, pretrained=False)))
    with torch.device("meta"):
        network = workload.build()
    new = tuple(f"{name}." for name in network.new_layers)
    kept = {name: each for name, each in network.module.named_parameters() if not name.startswith(new)}
    metrics = count_parameters(network) | {
        "pretrained_parameters": sum(each.numel() for each in kept.values()),
        "pretrained_biases": sum(each.numel() for name, each in kept.items() if name.endswith(".bias")),
    }
    return {"metrics": metrics, "privacy": {"epsilon": None, "delta": None, "accountant": NO_RELEASE}}


def rehearse(cells: dict[str, Settings]) -> None:
    """Refuses the first whose model does not fit its task, its tuning or its sizes."""
    seen = set()
    for label, settings in cells.items():
        shape = repr((settings.model, settings.task.name, settings.tuning, settings.seq_len, settings.image_size))
        if settings.job in ("speed", "train", "count") and shape not in seen:
            seen.add(shape)
            try:
                run(replace(settings, job="count"))
            except UsageError as error:
                raise UsageError(f"{label}: {error}") from error
