"""What `job=train` verifies of a checkpoint beyond its fingerprints, and the identity that a run keeps in it."""

from pathlib import Path
from secrets import token_hex

import torch
from torch import nn

from dpbench import records
from dpbench.errors import UsageError
from dpbench.tasks.labels import sort_labels
from dpbench.training.checkpoints import State


def get_run_id(state: State | None) -> str:
    """Random, and constant when the run resumes. A checkpoint without one gets a one-way function of its key."""
    if state is None:
        return token_hex(6)
    return state["progress"].get("run_id") or records.digest(["run id", state["key"]])


def needs_legacy_data(checkpoint: Path) -> bool:
    """Whether version 0.1.0 began this run, which must then keep its hold-out and its reading of cells."""
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
        return state["progress"].get("legacy_data", True)
    except Exception:  # there is no checkpoint, or `read_state` reports the damage
        return False


def check_labels(state: State, labels: list[str], model: nn.Module) -> None:
    """The data's fingerprint covers each row's label, but not the class index that `task.labels` gives it."""
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    same_shapes = all(shapes.get(name) == value.shape for name, value in state["parameters"].items())
    if "labels" in state["progress"]:
        expected_labels = state["progress"]["labels"]
        if labels != expected_labels:
            raise UsageError(f"the unfinished run has the labels {expected_labels}; give task.labels in that order")
    elif labels and not (same_shapes and labels == sort_labels(labels)):
        raise UsageError(
            "the unfinished run has exactly the labels that occur in the data, in ascending order; "
            "give task.labels accordingly"
        )
