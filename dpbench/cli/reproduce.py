"""`dpbench reproduce`: runs the experiments of `conf/experiment/` at one scale, and reports on them."""

import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dpbench.cli.commands import CONF, options, report
from dpbench.cli.overrides import prepare
from dpbench.cli.runner import announce, checked, in_one_line
from dpbench.errors import UsageError, require_choice, unknown
from dpbench.jobs.cell import run_cell
from dpbench.jobs.defaults import resolve
from dpbench.measure.isolation import isolated
from dpbench.settings import Settings

# The parts of an experiment that each scale runs.
SCALES = {"quick": ("quick",), "standard": ("quick", "standard"), "paper": ("paper",)}


@dataclass
class Part:
    minutes: float = 0.0  # a guess, which the clock corrects
    sweeps: list[str] = field(default_factory=list)  # each as it would follow `dpbench -m`


@dataclass
class Experiment:
    common: dict[str, str] = field(default_factory=dict)  # for the sweeps to refer to
    quick: Part = field(default_factory=Part)
    standard: Part = field(default_factory=Part)
    paper: Part = field(default_factory=Part)


class Planned(NamedTuple):
    label: str
    minutes: float
    settings: Settings


def reproduce(arguments: list[str]) -> None:
    names, overrides, own = [], [], {"scale": "quick", "dry_run": "false"}
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        if key.startswith("-"):
            raise UsageError(f"an experiment takes settings as key=value, and no option such as '{key}'")
        if key in own:
            own[key] = value.lower()
        elif key == "experiment" or not equals:
            names += (value or argument).split(",")
        else:
            overrides.append(argument)
    require_choice("scale", own["scale"], SCALES)
    require_choice("dry_run", own["dry_run"], ("true", "false"))
    cells = plan_cells(names or options("experiment"), own["scale"], overrides)
    if not cells:
        raise UsageError(f"{', '.join(names)} has nothing to run at scale={own['scale']}; choose another scale")
    if len(folders := {cell.settings.results_dir for cell in cells}) > 1:
        raise UsageError("one report reads one results_dir; give one")
    if own["dry_run"] == "true":
        _rehearse(cells)
    else:
        _run(cells)
        report([f"results_dir={folders.pop()}"])


def plan_cells(names: list[str], scale: str, overrides: list[str]) -> list[Planned]:
    """All the quick parts come first, so that a run that is stopped early has something on every claim."""
    if absent := [name for name in names if name not in options("experiment")]:
        raise unknown("experiment", absent[0], options("experiment"))
    cells = []
    try:
        with hydra.initialize_config_dir(str(CONF)):
            experiments = {name: _experiment(name) for name in names}
            for size in SCALES[scale]:
                for name, experiment in experiments.items():
                    part = getattr(experiment, size)
                    lines = [line for sweep in part.sweeps for line in _expand(sweep.split(), overrides)]
                    for line in lines:
                        settings = checked(hydra.compose("config", line))
                        cells.append(Planned(f"{name}: {' '.join(line)}", part.minutes / len(lines), settings))
    except (HydraException, OmegaConfBaseException) as error:
        raise in_one_line(error) from error
    return cells


def _experiment(name: str) -> Experiment:
    OmegaConf.resolve(config := hydra.compose(f"experiment/{name}"))
    experiment = OmegaConf.to_object(OmegaConf.merge(Experiment, config))
    assert isinstance(experiment, Experiment)
    return experiment


def _expand(sweep: list[str], overrides: list[str]) -> list[list[str]]:
    """Of two values for a key, the later one counts."""
    latest = {argument.partition("=")[0]: argument for argument in [*sweep, *overrides]}
    (lines,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(prepare([*latest.values()])), None)
    return lines


def _rehearse(cells: list[Planned]) -> None:
    resolved = {}
    for cell in cells:
        try:
            resolved[cell.label] = resolve(cell.settings)
        except UsageError as error:
            raise UsageError(f"{cell.label}: {error}") from error
    isolated("dpbench.jobs.count:rehearse", resolved)
    print(*resolved, f"{len(cells)} runs have usable settings and models; no data or weights were read", sep="\n")


def _run(cells: list[Planned]) -> None:
    left, failed = sum(cell.minutes for cell in cells), 0
    guessed = taken = left / 10  # so that the first few runs do not swing the estimate
    for number, cell in enumerate(cells, start=1):
        print(f"[{number}/{len(cells)}, about {left * taken / guessed:.0f} min left] {cell.label}", file=sys.stderr)
        start = time.monotonic()
        outcome = run_cell(cell.settings, in_sweep=True)
        assert outcome
        announce(outcome)
        left, failed = left - cell.minutes, failed + bool(outcome.error)
        if not (outcome.reused or outcome.error):
            guessed, taken = guessed + cell.minutes, taken + (time.monotonic() - start) / 60
    if failed:
        folder = Path(cells[0].settings.results_dir)
        print(f"{failed} of {len(cells)} runs gave no result; their records in {folder} say why", file=sys.stderr)
