"""The named commands. Each imports what it needs when it runs, so that the small ones start at once."""

import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

from dpbench.errors import UsageError, unknown

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = ("job", "model", "task", "mech", "tuning", "clipping", "noise")
CONFIG_FLAGS = {"--config-dir", "-cd"}

HELP = """\
Benchmarks and trains with differential privacy.

  dpbench [KEY=VALUE ...]          run one job
  dpbench -m KEY=A,B [...]         run every combination
  dpbench reproduce [NAME ...]     run the experiments, at scale=quick, standard or paper, and report
  dpbench report [FOLDER]          verdicts, tables and figures, from records
  dpbench epsilon KEY=VALUE ...    the ε of a run, or the noise for an ε
  dpbench leads FOLDER             dpbench against its peers, from records
  dpbench compare BASE HEAD        what changed between two folders of records
  dpbench list                     the jobs, models, tasks, mechanisms and experiments
  dpbench --cfg job [KEY=VALUE]    every key, with its value
  dpbench --config-dir FOLDER ...  add your own models, tasks and presets

Examples:
  dpbench model=gpt2 mech=bitfit
  dpbench -m mech=full,ghost,lora,bitfit seq_len=64,256
  dpbench job=train task=digits privacy.epsilon=3
  dpbench job=train task=text task.path=reviews.csv task.holdout=0.1 mech=lora
  dpbench job=factorize noise=aof steps=2000 noise.bands=100
  dpbench job=audit mech=lmo
  dpbench epsilon examples=67349 batch_size=1000 epochs=3 epsilon=8"""

EPSILON_KEYS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("examples", "batch_size", "steps", "bands", "buffers"), int),
    **dict.fromkeys(("epochs", "epsilon", "noise_multiplier", "delta", "momentum", "decay", "released"), float),
    **dict.fromkeys(("noise", "sampler", "schedule", "reading"), str),
}
EPSILON_USAGE = (
    "dpbench epsilon examples=N batch_size=B steps=T|epochs=E epsilon=ε|noise_multiplier=σ [delta=δ] [noise=KIND]"
)


def config_folders(arguments: list[str]) -> list[Path]:
    words = [word for each in arguments for word in (each.split("=", 1) if each.startswith("-") else [each])]
    folders = [Path(value) for flag, value in pairwise(words) if flag in CONFIG_FLAGS]
    if absent := [folder for folder in folders if not folder.is_dir()]:
        raise UsageError(f"there is no folder '{absent[0]}' for --config-dir")
    return folders


def options(group: str, folders: Sequence[Path] = ()) -> list[str]:
    return sorted({file.stem for folder in (CONF, *folders) for file in (folder / group).glob("*.yaml")})


def names_an_experiment(arguments: list[str]) -> bool:
    """A file in the user's own `experiment` folder is a preset for one run, and does not count."""
    own = {file.stem for folder in config_folders(arguments) for file in folder.glob("experiment/*.yaml")}
    pairs = [each.lstrip("+").partition("=") for each in arguments]
    others = [name for key, _, value in pairs if key == "experiment" for name in value.split(",") if name not in own]
    if own and (absent := [name for name in others if name not in options("experiment")]):
        raise unknown("experiment", absent[0], [*own, *options("experiment")])
    return bool(others)


def list_options(arguments: list[str]) -> None:
    folders = config_folders(arguments)
    named = [each for before, each in pairwise(["", *arguments]) if not {before, each.split("=")[0]} & CONFIG_FLAGS]
    own = [file.parent.name for folder in folders for file in folder.glob("*/*.yaml")]
    groups = dict.fromkeys([*GROUPS, "experiment", *own])
    for group in named or groups:
        if group not in groups:
            raise unknown("group", group, groups)
        print(f"{group}: {', '.join(options(group, folders))}")


def epsilon(arguments: list[str]) -> None:
    from dpbench.privacy.planning import caution, plan
    from dpbench.privacy.rounding import round_up

    if {"-h", "--help"} & set(arguments):
        print(EPSILON_USAGE)
        return
    values = {}
    for argument in arguments:
        key, _, text = argument.removeprefix("privacy.").removeprefix("noise.").partition("=")
        if key not in EPSILON_KEYS:
            raise unknown("key", key, EPSILON_KEYS, f"Usage: {EPSILON_USAGE}")
        try:
            values[key] = EPSILON_KEYS[key](text)
        except ValueError:
            kind = "whole number" if EPSILON_KEYS[key] is int else "number"
            raise UsageError(f"{key} must be a {kind}, not '{text}'") from None
    if not {"examples", "batch_size"} <= values.keys():
        raise UsageError(f"examples and batch_size are needed: {EPSILON_USAGE}")
    planned = plan(**values)
    spent = planned.spent(planned.steps)
    shown = {"epsilon": round_up(spent["epsilon"]), "delta": f"{planned.delta}{caution(planned)}"}
    for name, value in (spent | shown).items():
        print(f"{name}: {value}")


def show_leads(arguments: list[str]) -> None:
    from dpbench.records import read_all
    from dpbench.report.leads import leads

    if len(arguments) != 1 or not (table := leads(read_all(Path(arguments[0])))):
        raise UsageError("give one folder that holds records of job=speed, as in `dpbench leads results/local`")
    print(table)


def show_comparison(arguments: list[str]) -> None:
    """Exits with 1 if anything got worse."""
    from dpbench.records import read_all
    from dpbench.report.compare import TOLERANCE, compare

    option = re.fullmatch(r"tolerance=(\d*\.?\d+)", arguments[-1]) if arguments else None
    folders = [Path(each) for each in arguments[: len(arguments) - bool(option)]]
    if len(folders) != 2:
        raise UsageError("give two folders of records: dpbench compare BASE HEAD [tolerance=0.25]")
    base, head = map(read_all, folders)
    for folder, found in zip(folders, (base, head)):
        if not found:
            raise UsageError(f"'{folder}' holds no records; give the results_dir of a run")
    comparison = compare(base, head, float(option[1]) if option else TOLERANCE)
    if not comparison.pairs:
        raise UsageError("the two folders have no run with the same settings; run the same command for both")
    print(comparison.markdown)
    sys.exit(int(comparison.regressions > 0))


def report(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments) or len(arguments) > 1:
        raise UsageError("give at most one folder of records, as in `dpbench report results/local`")
    from dpbench.report.building import build

    print(*build(Path(arguments[0].removeprefix("results_dir=")).expanduser() if arguments else None), sep="\n")


def reproduce(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print("dpbench reproduce [EXPERIMENT ...] [scale=quick|standard|paper] [dry_run=true] [KEY=VALUE ...]")
    else:
        import_module("dpbench.cli.reproduce").reproduce(arguments)


COMMANDS = {
    "compare": show_comparison,
    "epsilon": epsilon,
    "leads": show_leads,
    "list": list_options,
    "report": report,
    "reproduce": reproduce,
}
