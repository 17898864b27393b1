"""The hardware and the code that a result depends on."""

import hashlib
import os
import platform
import subprocess
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from dpbench.peers.packages import PACKAGES, package_of
from dpbench.settings import Settings

PACKAGE = Path(__file__).parents[1]
LIBRARIES = ("dpbench", "torch", "torchvision", "transformers", "peft", "datasets", "dp-accounting", "numpy", "scipy")


def describe(settings: Settings, threads: int | None = None, gpu: str | None = None) -> dict[str, Any]:
    engine = settings.engine
    peer = {PACKAGES[engine][0]: package_of(engine).__version__} if engine in PACKAGES else {}
    return {
        "hardware": {
            "cpu": _processor(),
            "cores": os.cpu_count(),
            "threads": threads or int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "gpu": gpu,
            "system": f"{platform.system()} {platform.machine()}",
        },
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in LIBRARIES} | peer,
        "commit": _commit(),
        "code": _code(),
    }


def describe_device(settings: Settings, device: Any) -> dict[str, Any]:
    import torch

    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return describe(settings, torch.get_num_threads(), gpu)


def _code() -> str:
    """Without what only starts runs or reads their records, and so changes no result."""
    files = [each for each in PACKAGE.rglob("*.py") if each.relative_to(PACKAGE).parts[0] not in ("cli", "report")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:12]


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # a speed run needs only some of them
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if "model name" not in fields:
        return platform.processor()
    # A virtual machine may give one name to several generations.
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def _commit() -> str | None:
    if not (PACKAGE.parent / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(PACKAGE), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
