"""Checks `key=value` arguments before Hydra sees them, and lets a group's value be more than a file's name."""

import re
from dataclasses import fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from dpbench.cli.commands import COMMANDS, GROUPS, config_folders, options
from dpbench.cli.quoting import quote_list, quote_text
from dpbench.errors import UsageError, unknown
from dpbench.records import digest
from dpbench.settings import Settings

OTHER_MODELS = "Or give a folder, or a hub id as owner/name."
VERBATIM = ("data_dir", "results_dir", "checkpoint_dir", "task.path", "task.eval_path", "task.label", "privacy.key")
VERBATIM_LISTS = ("task.columns", "task.labels")
FLAGS = {"--multirun", "-m", "--resolve"}
FLAGS_WITH_VALUE = {"--cfg", "-c", "--package", "-p", "--config-dir", "-cd", "--info", "-i"}
MODES = ({"--multirun", "-m"}, {"--cfg", "-c"}, {"--info", "-i"})


def _keys(settings: Any, prefix: str = "") -> dict[str, Any]:
    keys = {}
    for field in fields(settings):
        value = keys[prefix + field.name] = getattr(settings, field.name)
        keys |= _keys(value, f"{prefix}{field.name}.") if is_dataclass(value) else {}
    return keys


KEYS = _keys(Settings())


def prepare(arguments: list[str]) -> list[str]:
    """Flags first, as Hydra's parser wants them, and then the overrides."""
    flags: list[str] = []
    overrides: list[str] = []
    for before, argument in zip(["", *arguments], arguments):
        (flags if argument.startswith("-") or before in FLAGS_WITH_VALUE else overrides).append(argument)
    for before, flag in pairwise(["", *flags]):
        if before not in FLAGS_WITH_VALUE and flag.partition("=")[0] not in FLAGS | FLAGS_WITH_VALUE:
            name = flag.lstrip("-").partition("=")[0].replace("-", "_")
            raise UsageError(f"unknown option '{flag}'; settings have no dashes, as in {name}=VALUE")
    names = {flag.partition("=")[0] for flag in flags}
    if sum(bool(names & mode) for mode in MODES) > 1:
        raise UsageError("give one of -m, --cfg and --info")
    if flags and flags[-1] in FLAGS_WITH_VALUE:
        raise UsageError(f"{flags[-1]} needs a value, as in --cfg job, --info all or --config-dir FOLDER")
    folders = config_folders(flags)
    return flags + [_prepare(override, folders) for override in overrides]


def _prepare(override: str, folders: list[Path]) -> str:
    key, equals, value = override.partition("=")
    name = key.lstrip("+~")
    if override in options("job"):
        raise UsageError(f"a job is a setting; did you mean 'job={override}'?")
    if not equals:
        raise unknown("command", override, COMMANDS, "Settings are written key=value.")
    if name.startswith(("hydra.", "hydra/")):
        return override
    if name not in GROUPS and any((folder / name).is_dir() for folder in folders):  # a group of the user's own
        return f"+{name}={value}"
    if name in GROUPS:
        known = options(name, folders)
        values = [value] if Path(value).is_dir() else value.split(",")
        return f"{name}={','.join(_option(name, each.strip(), known) for each in values)}"
    if name not in KEYS and not any(name.startswith(f"{each}.") for each in KEYS if re.search("shape$|hub$|lr$", each)):
        nested = [each for each in KEYS if each.endswith(f".{name}") and ".recipe." not in each]
        raise UsageError(f"unknown key '{name}'; did you mean '{nested[0]}'?") if nested else _unknown_key(name)
    if is_dataclass(KEYS.get(name)):
        raise UsageError(
            f"'{name}' holds several settings; set one, such as {name}.{fields(KEYS[name])[0].name}={value}"
        )
    if name.startswith(("model.shape.", "task.hub.")):  # the file lists only what differs from the defaults
        return f"++{name}={value}"
    if name in VERBATIM_LISTS:
        return f"{key}={quote_list(value)}"
    if isinstance(KEYS.get(name), list) and not value.startswith("["):
        return f"{key}={','.join(f'[{each}]' for each in value.split(','))}"
    if name in VERBATIM and value != "null":
        return f"{key}={quote_text(value)}"
    return override


def _unknown_key(name: str) -> UsageError:
    error = unknown("key", name, KEYS)
    return (
        error if "did you mean" in str(error) else UsageError(f"unknown key '{name}'; `dpbench --cfg job` lists them")
    )


def _option(group: str, value: str, known: list[str]) -> str:
    """A folder, a hub id or a combination of tunings gets an entry made for it."""
    value = value.strip("'\"")
    if value in known:
        return value
    node: dict[str, Any]
    if group == "tuning" and "+" in value:
        node = {"kinds": value.split("+")}
    elif group == "model" and ("/" in value or (value and Path(value).is_dir())):
        source = str(Path(value).expanduser()) if value.startswith("~") else value
        node = dict.fromkeys(("name", "source"), source.replace("${", "\\${"))
    else:
        raise unknown(group, value, known, OTHER_MODELS if group == "model" else "")
    alias = f"given-{digest(value)}"
    ConfigStore.instance().store(group=group, name=alias, node=node, replace=True)
    return alias
