"""One JSON file for each run. docs/records.md describes the format."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any

from dpbench.errors import UsageError
from dpbench.files import replacing
from dpbench.schemas import find_record_violation

FORMAT = 1

Record = dict[str, Any]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def path_for(folder: Path, config: dict[str, Any], env: dict[str, Any]) -> Path:
    """The same only when the configuration, hardware, code and data are all the same."""
    if "model" in config:
        subject = [Path(config["model"]["name"]).name[:40], config["task"]["name"], config["mech"]]
    else:
        subject = [config.get("noise", {}).get("kind", "steps"), str(config["steps"])]
    words = [config["job"], *subject, config["engine"]]
    identity = digest([config, {name: value for name, value in env.items() if name != "commit"}])
    return folder / f"{re.sub(r'[^A-Za-z0-9_-]', '_', '-'.join(words).removesuffix('-dpbench'))}-{identity}.json"


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def write(path: Path, record: Record, mode: int = 0o666) -> None:
    try:
        with replacing(path, mode) as file:
            file.write(json.dumps(_strict(record), indent=2, allow_nan=False).encode() + b"\n")
    except OSError as error:
        raise UsageError(f"cannot write '{path}' ({error.strerror}); make room, and run the same command") from error


def read_json(path: Path, remedy: str) -> Any:
    """Raises a `UsageError` that ends in `remedy` if the file cannot be read or parsed."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UsageError(f"cannot read '{path}' ({error.strerror}); {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"'{path}' is not JSON ({error}); {remedy}") from error


def read(path: Path, remedy: str = "move it out of the directory") -> Record:
    record = read_json(path, remedy)
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise UsageError(f"'{path}' is not a record of format {FORMAT}; upgrade dpbench, or {remedy}")
    if violation := find_record_violation(record):
        raise UsageError(f"'{path}' is not a valid record: {violation}; {remedy}")
    return record


def finished(path: Path) -> Record | None:
    """The content of `path`, if it is JSON and says that its run succeeded. `read` validates the other fields."""
    try:
        record = read_json(path, remedy="")
    except UsageError:
        return None
    return record if isinstance(record, dict) and record.get("status") == "ok" else None


def read_all(folder: Path) -> list[Record]:
    return [read(path) for path in sorted(folder.glob("*.json"))]


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they are written as the strings that `float` reads."""
    if isinstance(value, dict):
        return {name: _strict(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
