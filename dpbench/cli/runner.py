"""Composes the settings with Hydra, runs each cell, and prints the outcome."""

import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from rich.console import Console

from dpbench.cli.commands import CONF
from dpbench.cli.overrides import prepare
from dpbench.cli.quoting import quote_string
from dpbench.cli.workers import exit_with_launcher, stop_workers_on_exit
from dpbench.errors import UsageError, first_line
from dpbench.jobs.cell import Outcome, run_cell
from dpbench.privacy.rounding import format_guarantee
from dpbench.report.tables import tables
from dpbench.settings import Settings

PIPED_WIDTH = 160
NOTE = "outcome.pickle"  # a launcher runs a cell in another process, and Hydra hands back nothing

ConfigStore.instance().store(name="schema", node=Settings)


def settings_of(arguments: list[str]) -> Settings:
    """What the command line would hand to a job."""
    with hydra.initialize_config_dir(str(CONF)):
        return checked(hydra.compose("config", prepare(arguments)))


def checked(config: Any) -> Settings:
    """Merged once more, because Hydra lets `+key=value` past the schema."""
    settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Settings), config))
    assert isinstance(settings, Settings)
    return settings


def run(arguments: list[str]) -> int:
    """Returns the exit code: 1 if any cell failed, or an audit found more than the reported ε."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, so that the error can be put in one line
    prepared, launched = prepare(arguments), any(each.startswith("hydra/launcher=") for each in arguments)
    # The records hold all that Hydra would log. A cluster's machines share the working folder, but not /tmp.
    scratch = Path(tempfile.mkdtemp(prefix=".dpbench-", dir=Path.cwd() if launched else None))
    sys.argv[1:] = [*prepared, *(f"hydra.{mode}.dir={quote_string(str(scratch))}" for mode in ("run", "sweep"))]
    notes = None
    try:
        with stop_workers_on_exit():
            hydra.main(config_path=str(CONF), config_name="config")(cell)()
        notes = [pickle.loads(file.read_bytes()) for file in scratch.rglob(NOTE)]
    except (HydraException, OmegaConfBaseException) as error:
        raise in_one_line(error) from error
    finally:
        if notes is None and (scratch / ".submitit").exists():  # cells may still be queued, and need their files
            print(f"dpbench: the launcher's files and logs are kept in {scratch}", file=sys.stderr)
        else:
            shutil.rmtree(scratch, ignore_errors=True)

    records = []
    for _, announced, outcome in sorted(notes, key=lambda note: note[0]):
        if isinstance(outcome, UsageError):
            raise outcome
        if not announced:
            announce(outcome)
        records.append(outcome.record)
    if any(record["status"] == "ok" for record in records):
        console = Console(width=None if sys.stdout.isatty() else PIPED_WIDTH)
        for table in tables(records):
            console.print(table)
    return int(any(record["status"] != "ok" or record["metrics"].get("exceeds_reported") for record in records))


def cell(config: Any) -> None:
    hydra_config = HydraConfig.get()
    in_sweep = hydra_config.mode == RunMode.MULTIRUN
    number = hydra_config.job.num if in_sweep else 0
    launched = in_sweep and not hydra_config.launcher._target_.endswith(".BasicLauncher")
    if launched and hydra_config.launcher._target_.endswith((".JoblibLauncher", ".LocalLauncher")):
        exit_with_launcher()
    outcome: Outcome | UsageError | None
    try:
        settings = checked(config)
        if in_sweep:
            names = f"model={settings.model.name} task={settings.task.name} mech={settings.mech}"
            if settings.job not in ("speed", "train"):
                names = f"noise={settings.noise.kind} steps={settings.steps}"
            print(f"cell {number + 1}: {names}", file=sys.stderr)
        outcome = run_cell(settings, in_sweep, side_by_side=launched)
        if outcome and not launched:
            announce(outcome)
    except (UsageError, OmegaConfBaseException) as error:  # Hydra would print a line of its own
        outcome = in_one_line(error)
    if outcome:
        (Path(hydra_config.runtime.output_dir) / NOTE).write_bytes(pickle.dumps((number, not launched, outcome)))


def announce(outcome: Outcome) -> None:
    record = outcome.record
    if record["status"] != "ok":
        cause = "out of memory" if record["status"] == "oom" else "failed"
        print(f"dpbench: {cause}: {outcome.error} (recorded in {outcome.path})", file=sys.stderr, flush=True)
        return
    print(f"record: {outcome.path}" + " (already run; rerun=true runs it again)" * outcome.reused, flush=True)
    if "model_dir" in record:
        folder = outcome.path.parent / record["model_dir"]
        state = f"loads with {record['model_loader']}" if folder.is_dir() else "no longer there"
        print(f"model: {folder} ({state})", flush=True)
    if (total := record.get("data_total")) and total["run_count"] > 1:
        guarantee = format_guarantee(total["epsilon"], total["delta"])
        print(f"total of the {total['run_count']} runs on this data, up to this one: {guarantee}", flush=True)


def in_one_line(error: Exception) -> UsageError:
    if isinstance(error, UsageError):
        return error
    if first_line(error).startswith("Ambiguous value"):
        return UsageError(f"{first_line(error)}; add -m to sweep over the values, or write a list as [a,b]")
    if "hydra/launcher" in first_line(error):
        return UsageError(f"{first_line(error)}; the extra dpbench[launchers] has joblib and submitit_slurm")
    cause = f": {first_line(error.__cause__)}" if error.__cause__ else ""
    fault = first_line(error).partition(" out of [")[0]  # Hydra goes on to list our own arguments too
    return UsageError(f"{fault}{cause}; `dpbench --help` shows the usage")
