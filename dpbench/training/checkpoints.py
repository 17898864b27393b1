"""All that a trainer needs to go on as if it had never stopped. It holds the key, so it is as secret as the data."""

import pickle
import time
import zipfile
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from dpbench.errors import UsageError, first_line
from dpbench.files import OWNER_ONLY, replacing
from dpbench.privacy.keys import Key
from dpbench.privacy.storing import store_plan
from dpbench.training import ranks
from dpbench.training.trainer import Trainer

FORMAT = 2
# By default, checkpoints are this far apart, or further if they would take more than this share of the time.
LEAST_GAP_S, MOST_SHARE = 60.0, 0.02

State = dict[str, Any]


def read_state(path: Path, inputs: dict[str, Any]) -> State | None:
    """`inputs` are fingerprints of the data and the model. The same noise on other data would reveal the difference."""
    if not path.exists():
        return None
    remedy = f"restore it, or remove '{path.parent}' to start anew, which spends ε again"
    try:
        _verify_checksums(path)
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read '{path}' ({first_line(error)[:100]}); {remedy}") from error
    if state["format"] > FORMAT:
        raise UsageError(f"'{path}' has format {state['format']}; upgrade dpbench to resume it")
    changed = sorted(name for name in inputs | state["inputs"] if inputs.get(name) != state["inputs"].get(name))
    if state["format"] == 1:  # such a run may now have to remove overlapping evaluation rows, or name its columns
        changed = [name for name in changed if name != "eval"]
        if changed == ["train"]:
            remedy = f"if you added task.columns, give only the one or two that 0.1.0 read; otherwise {remedy}"
    if changed:
        what = {"train": "training data", "eval": "evaluation data"}.get(changed[-1], changed[-1])
        raise UsageError(f"the {what} has changed since step {state['steps_taken']}; {remedy}")
    return _migrate_format_1(state) if state["format"] == 1 else state


def _verify_checksums(path: Path) -> None:
    """`torch.load` ignores the CRC that the archive stores for each tensor."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip() is not None:
            raise zipfile.BadZipFile("it is damaged: a CRC does not match")


def _migrate_format_1(state: State) -> State:
    """Format 1 drew from PCG64. The run keeps its partition and its past draws, and takes new ones from the cipher."""
    sampler_name, sampler_fields = state["plan"]["sampler"]
    plan = state["plan"] | {"sampler": [sampler_name, sampler_fields | {"pcg_partition": True}]}
    return state | {"format": FORMAT, "plan": plan, "first_cipher_step": state["steps_taken"]}


def restore(trainer: Trainer, state: State) -> None:
    """Into a new trainer, made with the state's plan."""
    parameters = dict(trainer.clipper.model.named_parameters())
    with torch.no_grad():
        for name, value in state["parameters"].items():
            parameters[name].copy_(value)
    trainer.update.optimizer.load_state_dict(deepcopy(state["optimizer"]))
    trainer.update.lay_out([parameters[name] for name in state["layout"]])
    trainer.steps_taken, trainer.noise.key = state["steps_taken"], Key(bytes.fromhex(state["key"]))
    trainer.noise.first_cipher_step = state["first_cipher_step"]
    if ranks.rank() == 0:
        trainer.noise.resume(trainer.steps_taken, state["noise"], trainer.update.device)


class Checkpoints:
    """Of the parameters that train now, and go on being saved if they are frozen later."""

    def __init__(self, path: Path, trainer: Trainer, inputs: dict[str, Any], every: int | None) -> None:
        self._path, self._trainer, self._every = path, trainer, every
        self._fixed = {"format": FORMAT, "inputs": inputs, "plan": store_plan(trainer.plan)}
        self._names: dict[torch.Tensor, str] = {
            parameter: name for name, parameter in trainer.clipper.model.named_parameters()
        }
        self._trained = [parameter for parameter in self._names if parameter.requires_grad]
        self._next_s = 0.0

    def due(self) -> bool:
        return self._trainer.steps_taken % self._every == 0 if self._every else time.monotonic() >= self._next_s

    def write(self, progress: dict[str, Any]) -> None:
        trainer, start = self._trainer, time.monotonic()
        state = self._fixed | {
            "steps_taken": trainer.steps_taken,
            "key": trainer.noise.key.reveal().hex(),
            "first_cipher_step": trainer.noise.first_cipher_step,
            "parameters": {self._names[each]: each.detach() for each in self._trained},
            "optimizer": trainer.update.optimizer.state_dict(),
            "layout": [self._names[each] for each in trainer.update.layout],
            "noise": trainer.noise.buffers,
            "progress": progress,
        }
        try:
            with replacing(self._path, OWNER_ONLY) as file:
                torch.save(state, file)
        except (OSError, RuntimeError) as error:  # torch's writer wraps the file's error
            cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", first_line(error))
            raise UsageError(
                f"cannot write the checkpoint in '{self._path.parent}' ({cause}); make room, and run the same command"
            ) from error
        self._next_s = time.monotonic() + max(LEAST_GAP_S, (time.monotonic() - start) / MOST_SHARE)
