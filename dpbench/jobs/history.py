"""The runs that have trained on a data set, in any `results_dir`, so that no run spends ε again silently.

Each run is one file under `$XDG_STATE_HOME/dpbench/history`, written atomically, so concurrent runs need no lock.
"""

import math
import os
import sys
from pathlib import Path

from dpbench import records, schemas
from dpbench.errors import UsageError
from dpbench.files import OWNER_ONLY, state_dir
from dpbench.models.lineage import parse_run_budget
from dpbench.privacy.composition import RunBudget
from dpbench.settings import Settings


class DataHistory:
    """Runs are indexed by the fingerprint of their data, and by `task.path`, which also matches an edited file."""

    def __init__(self, settings: Settings, fingerprint: str) -> None:
        self._fingerprint, self._data_path = fingerprint, _resolve_path(settings.task.path)
        keys = [f"data-{fingerprint}"]
        if self._data_path:
            keys.append(f"path-{records.digest(self._data_path)}")
        root = state_dir() / "history"
        self._directories = [root / key for key in keys]
        for directory in (root, *self._directories):
            try:
                directory.mkdir(0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"cannot create '{directory}' ({error.strerror}); make it writable") from error
            if not os.access(directory, os.W_OK):
                raise UsageError(f"cannot write in '{directory}'; make it writable")

    def add_run(self, run: RunBudget) -> None:
        """Idempotent, so a resumed run counts once."""
        for directory in self._directories:
            path = directory / f"{records.digest(run.id)}.json"
            if not path.exists():
                records.write(path, run._asdict(), OWNER_ONLY)

    def list_runs(self) -> list[RunBudget]:
        paths = {path.name: path for directory in self._directories for path in directory.glob("*.json")}
        return [_read_entry(paths[name]) for name in sorted(paths)]

    def import_records(self, results_directory: Path) -> None:
        """Adds the runs on this data that have a record but no entry, such as those of another installation."""
        for path in sorted(results_directory.glob("train-*.json")):
            try:
                record = records.read(path)
            except UsageError:
                print(f"dpbench: '{path}' is not a valid record, so it adds nothing to any total ε", file=sys.stderr)
                continue
            if record["job"] != "train" or record["status"] != "ok":
                continue
            fingerprint = record["env"].get("data", {}).get("train")
            same_path = self._data_path and _resolve_path(record["config"]["task"].get("path")) == self._data_path
            if fingerprint == self._fingerprint or same_path:
                run = record.get("run", {"id": Path(record["model_dir"]).name, "data": fingerprint})
                self.add_run(parse_run_budget(run, record["privacy"]))


def _resolve_path(path: str | None) -> str | None:
    return os.path.realpath(Path(path).expanduser()) if path else None


def _read_entry(path: Path) -> RunBudget:
    """A damaged entry is evidence of a run whose ε is unknown, so it counts as ε = ∞."""
    try:
        entry = records.read_json(path, remedy="")
    except UsageError:
        entry = None
    if schemas.find_violation(entry, schemas.RUN | schemas.GUARANTEE):
        return RunBudget(path.stem, None, math.inf, 0.0)
    return parse_run_budget(entry, entry)
