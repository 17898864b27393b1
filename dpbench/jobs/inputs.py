"""The device, the data and the weights that a run of a model depends on."""

import hashlib
import hmac
import secrets
from pathlib import Path
from typing import Any

from dpbench.files import OWNER_ONLY, locked, replacing, state_dir
from dpbench.jobs import environment
from dpbench.jobs.workload import Workload
from dpbench.records import digest
from dpbench.settings import Settings
from dpbench.tasks.data import fingerprint

MODEL_FILES = (".json", ".safetensors", ".bin", ".txt", ".model")  # and no data that lies beside them


def describe(settings: Settings) -> dict[str, Any]:
    """Also the first to refuse a model, a device or data that cannot be used."""
    workload = Workload(settings)
    data = fingerprints(workload)
    keyed_names = ["train", "eval"]
    if settings.model.source and Path(settings.model.source).is_dir():  # data files may be in that directory
        keyed_names.append("model")
    data |= {name: get_recorded_fingerprint(settings, data[name]) for name in keyed_names if name in data}
    return environment.describe_device(settings, workload.device) | {"data": data}


def fingerprints(workload: Workload) -> dict[str, str]:
    settings, data = workload.settings, {}
    if settings.task.kind != "synthetic":
        splits = {"train": False, "eval": True} if settings.job == "train" else {"train": False}
        data = {name: fingerprint(rows) for name, held in splits.items() if (rows := workload.rows(held))}
    if workload.seq_len and workload.reader is not None:
        data["tokenizer"] = Path(workload.reader.name_or_path).name
    if model := _model_version(settings, workload.config):
        data["model"] = model
    return data


def get_recorded_fingerprint(settings: Settings, fingerprint: str) -> str:
    """The form of `fingerprint` that a record or a manifest may hold: keyed, unless the data is public."""
    return _disguised(fingerprint) if settings.task.path or not settings.task.public else fingerprint


def _disguised(plain: str) -> str:
    """Whoever knew all rows but one could test guesses against a plain hash. This one needs the user's secret."""
    salt = state_dir() / "salt"
    with locked(salt.with_suffix(".lock")):
        if not salt.exists():
            with replacing(salt, OWNER_ONLY) as file:
                file.write(secrets.token_bytes(32))
    return hmac.digest(salt.read_bytes(), plain.encode(), "sha256").hex()[:16]


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _model_version(settings: Settings, config: Any) -> str | None:
    source = settings.model.source
    if not source or (settings.model.shape and not settings.model.pretrained):
        return None
    if Path(source).is_dir():
        files = sorted(file for file in Path(source).iterdir() if file.suffix in MODEL_FILES)
        return digest([(file.name, _hash(file)) for file in files])
    return getattr(config, "_commit_hash", None) or source
