"""Runs one configuration, or finds that it has been run, and leaves a record either way."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dpbench import records
from dpbench.errors import UsageError
from dpbench.jobs.defaults import resolve
from dpbench.jobs.devices import get_world_size, own_device
from dpbench.jobs.slots import Slot, claim_slot
from dpbench.jobs.speed import speed
from dpbench.machine import GIB
from dpbench.measure.isolation import Crashed, OutOfMemory, isolated
from dpbench.settings import Settings

# Where things are kept, and whether to run again, change no result.
NOT_RECORDED = ("data_dir", "results_dir", "rerun", "checkpoint_dir", "checkpoint_every", "ignore_unfinished")
# The module that says what each job's result depends on, where that is more than the environment.
DESCRIBERS = {"speed": "inputs", "train": "inputs", "count": "inputs", "audit": "audit"}
TORCHRUN = "dpbench.jobs.torchrun:take_part"
WITHHELD = "the cause was printed and not stored, since it could tell of the data"


class Outcome(NamedTuple):
    record: records.Record
    path: Path
    reused: bool = False
    error: str = ""


def run_cell(settings: Settings, in_sweep: bool, side_by_side: bool = False) -> Outcome | None:
    """Outside a sweep, a setting that cannot be used raises `UsageError` and leaves no record.

    Under torchrun, the first rank alone has an outcome.
    """
    if get_world_size() > 1 and (in_sweep or settings.job != "train"):
        raise UsageError("torchrun is for one run of job=train; spread a sweep with hydra/launcher=joblib")
    if get_world_size() > 1 and os.environ["RANK"] != "0":
        try:
            isolated(TORCHRUN, settings)
            return None
        except (OutOfMemory, Crashed) as error:
            raise UsageError(f"rank {os.environ['RANK']} failed: {error}") from error
    with ExitStack() as claims:
        return Cell(settings, in_sweep, claims).run(side_by_side)


class Cell:
    def __init__(self, settings: Settings, in_sweep: bool, claims: ExitStack) -> None:
        self.settings, self.in_sweep, self.claims = settings, in_sweep, claims
        self.folder = Path(settings.results_dir).expanduser()
        self.env: dict[str, Any] = {}
        self.slot: Slot | None = None

    @property
    def path(self) -> Path:
        return records.path_for(self.folder, _config(self.settings), self.env)

    def run(self, side_by_side: bool) -> Outcome:
        try:
            self.settings = resolve(self.settings)
            _prepare(self.folder)
            if self.settings.job == "train":
                self.slot = self.claims.enter_context(claim_slot(self.settings, _config(self.settings)))
            placed = self.claims.enter_context(own_device(self.settings)) if side_by_side else self.settings
            describer = DESCRIBERS.get(placed.job, "environment")
            needs_torch = describer != "environment"
            self.env = isolated(f"dpbench.jobs.{describer}:describe", placed, needs_torch=needs_torch)
            if not placed.rerun and (record := self._find_finished_record()):
                if get_world_size() > 1:
                    isolated(TORCHRUN, placed)
                return self._close(Outcome(record, self.path, reused=True))
            result = self._compute(placed, needs_torch)
        except UsageError as error:
            if not self.in_sweep:
                raise
            result = {"status": "error", "error": str(error)}
        except OutOfMemory as error:
            result = {"status": "oom", "error": f"{error}; lower micro_batch_tokens, seq_len or the model's size"}
        except Crashed as error:
            result = {"status": "error", "error": error.cause, "traceback": error.trace}
        return self._close(self._record(result))

    def _find_finished_record(self) -> records.Record | None:
        """A damaged record is replaced by running again, unless that would spend ε again."""
        if not self.path.exists():
            return None
        try:
            record = records.read(self.path, "restore it, or add rerun=true to train again, which spends ε again")
        except UsageError:
            if self.slot and not self.slot.state.exists():
                raise
            return None
        return record if record["status"] == "ok" else None

    def _compute(self, settings: Settings, needs_torch: bool) -> dict[str, Any]:
        limit = int(settings.memory_limit_gib * GIB) if settings.memory_limit_gib else None
        apart = partial(isolated, limit_bytes=limit, needs_torch=needs_torch)
        if settings.job == "speed":
            return speed(settings, apart)
        if not self.slot:
            return apart(f"dpbench.jobs.{settings.job}:run", settings)
        name = self.slot.model_name()
        if not (self.slot.state.exists() or self.in_sweep or settings.ignore_unfinished):
            self.slot.refuse_changed_settings()
        paths = self.folder / "models" / (name or self.slot.begin(self.path.stem)), self.slot.state
        return (
            apart(TORCHRUN, settings, paths)
            if get_world_size() > 1
            else apart("dpbench.jobs.train:train", settings, *paths)
        )

    def _record(self, result: dict[str, Any]) -> Outcome:
        error, path = result.get("error", ""), self.path
        if error and self.settings.sensitive:
            result = {"status": result["status"], "error": WITHHELD}
        record = {
            "format": records.FORMAT,
            "job": self.settings.job,
            "status": "ok",
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "config": _config(self.settings),
            "env": self.env,
            "metrics": {},
            "privacy": {"epsilon": None, "delta": None},
        } | result
        _prepare(self.folder)
        earlier = records.finished(path) or {}
        if error and path.exists() and not _is_failure_record(path):  # keep an earlier result, even a damaged one
            path, earlier = path.with_stem(f"{path.stem}-failed"), {}
        records.write(path, record)
        replaced = _model_name(earlier)
        if self.settings.rerun and replaced.startswith(path.stem) and replaced != _model_name(record):
            shutil.rmtree(self.folder / "models" / replaced, ignore_errors=True)
        return Outcome(record, path, error=error)

    def _close(self, outcome: Outcome) -> Outcome:
        """The checkpoint goes only once a record names its model."""
        if self.slot and self.slot.model_name() == _model_name(outcome.record):
            self.slot.state.unlink()
        return outcome


def _model_name(record: records.Record) -> str:
    return Path(str(record.get("model_dir", ""))).name


def _is_failure_record(path: Path) -> bool:
    try:
        return records.read(path)["status"] != "ok"
    except UsageError:
        return False


def _config(settings: Settings) -> dict[str, Any]:
    config = {name: value for name, value in asdict(settings).items() if name not in NOT_RECORDED}
    if settings.privacy.key is not None:
        config["privacy"]["key"] = f"given, with digest {records.digest(settings.privacy.key)}"
    if settings.job == "factorize":
        schedule = {"optimizer": {"schedule": settings.optimizer.schedule}}
        return {name: config[name] for name in ("job", "engine", "steps", "noise")} | schedule
    if settings.job == "bsr":
        return {name: config[name] for name in ("job", "engine", "steps")}
    if settings.job == "lmo":
        sizes = {"task": {"train_examples": settings.task.train_examples}}
        return {name: config[name] for name in ("job", "engine", "steps", "batch_size", "privacy")} | sizes
    if settings.job == "audit":
        names = ("job", "mech", "engine", "steps", "clipping", "noise", "privacy", "audit", "device")
        # Nested, because a top-level `model` marks a record that has a model's metrics.
        probed = {name: config[name] for name in ("model", "task", "tuning", "precision", "seed")}
        return {name: config[name] for name in names} | {"probed": probed}
    del config["audit"]
    del config["model"]["recipe"], config["task"]["recipe"]  # what was taken from them stands in the other settings
    return config


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make results_dir '{folder}' ({error.strerror}); choose another") from error
    if not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write in results_dir '{folder}'; choose another")
