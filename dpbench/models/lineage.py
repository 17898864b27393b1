"""Reads a saved model's manifest, and the training runs that its weights derive from."""

import math
import re
from pathlib import Path
from typing import Any

from dpbench import records, schemas
from dpbench.errors import UsageError
from dpbench.models.sources import MANIFEST
from dpbench.privacy.composition import RunBudget, compose_runs
from dpbench.settings import ModelSettings

FORMAT = 1
ADAPTER_CONFIG = "adapter_config.json"
MODEL_DIRECTORY_NAME = re.compile(r"train-.*-[0-9a-f]{12}-[0-9a-f]{6}")  # as job=train names it
COMPOSITION = (
    "epsilon and delta are the sums over earlier_runs and this_run, and hold for an example that all of them "
    "trained on; this_run holds only for an example that no earlier run trained on"
)


def read_manifest(path: Path) -> dict[str, Any]:
    remedy = "restore it from a copy of the model"
    manifest = records.read_json(path, remedy)
    violation = schemas.find_violation(manifest, {"format": schemas.INTEGER})
    if not violation and manifest["format"] > FORMAT:
        raise UsageError(f"'{path}' has format {manifest['format']}; upgrade dpbench to read it")
    if violation := violation or schemas.find_violation(manifest, schemas.MANIFEST):
        raise UsageError(f"'{path}' is not a valid manifest: {violation}; {remedy}")
    return manifest


def find_earlier_runs(model: ModelSettings) -> list[RunBudget]:
    """The runs of dpbench that trained the initial weights of `model`, oldest first."""
    if not (model.pretrained and model.source):
        return []
    return _trace_source(model.source, visited=frozenset())


def compose_privacy(privacy: dict[str, Any], earlier_runs: list[RunBudget], run: RunBudget) -> dict[str, Any]:
    """Returns `privacy`, which describes `run`, with the `epsilon` and `delta` of the resulting model."""
    if not earlier_runs:
        return privacy
    epsilon, delta = compose_runs([*earlier_runs, run])
    return privacy | {
        "epsilon": epsilon,
        "delta": delta,
        "composition": COMPOSITION,
        "this_run": {"epsilon": run.epsilon, "delta": run.delta},
        # Different fingerprints do not prove that two data sets are disjoint.
        "earlier_runs": [
            earlier._asdict() | {"data_overlap": "same" if earlier.data == run.data else "unknown"}
            for earlier in earlier_runs
        ],
    }


def parse_run_budget(run: dict[str, Any], privacy: dict[str, Any]) -> RunBudget:
    """From the fields `run` and `privacy` of a record or a manifest."""
    guarantee = privacy.get("this_run", privacy)
    return RunBudget(run["id"], run["data"], float(guarantee["epsilon"]), guarantee["delta"])


def _trace_source(source: str, visited: frozenset[Path]) -> list[RunBudget]:
    directory = Path(source).resolve()
    name = directory.name
    if directory in visited or (not directory.is_dir() and MODEL_DIRECTORY_NAME.fullmatch(name) and source[0] in "./"):
        return [RunBudget(name, None, math.inf, 0.0)]  # a base model that was overwritten or deleted: no bound is known
    visited |= {directory}
    manifest_path = directory / MANIFEST if directory.is_dir() else _download_manifest(source)
    if manifest_path and manifest_path.exists():
        manifest = read_manifest(manifest_path)
        privacy = manifest["privacy"]
        if "run" in manifest:
            earlier_runs = [parse_run_budget(earlier, earlier) for earlier in privacy.get("earlier_runs", [])]
            return [*earlier_runs, parse_run_budget(manifest["run"], privacy)]
        # Without `run`, a manifest describes the last run only, and names its base model.
        run, base = parse_run_budget({"id": name, "data": None}, privacy), manifest["model"]["source"]
        return [*(_trace_source(base, visited) if base else []), run]
    if (directory / ADAPTER_CONFIG).is_file():
        adapter = records.read_json(directory / ADAPTER_CONFIG, "restore it from a copy of the adapter")
        if not schemas.find_violation(adapter, {"base_model_name_or_path": schemas.STRING}):
            return _trace_source(adapter["base_model_name_or_path"], visited)
    return []


def _download_manifest(repository: str) -> Path | None:
    """The manifest of a model that was uploaded to the Hugging Face hub, if `repository` has one."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, MANIFEST))
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
