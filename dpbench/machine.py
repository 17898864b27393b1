"""How much of the host's memory a run takes, and may take."""

import re
import sys
from pathlib import Path

import psutil

from dpbench.cgroups import list_available_bytes

GIB = 2**30
SAFE_SHARE = 0.8  # of the memory that is free


def safe_memory_bytes() -> int:
    """psutil sees the whole host, so the limits of a container or a Slurm job come from the cgroups."""
    return int(SAFE_SHARE * min([psutil.virtual_memory().available, *list_available_bytes()]))


def peak_resident_bytes() -> int | None:
    """Of this process. Not `ru_maxrss`, which a process inherits from its parent."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def free_bytes(limit_bytes: int | None = None) -> int:
    """What this process may still take, within a limit on its whole resident set."""
    return min(safe_memory_bytes(), (limit_bytes or sys.maxsize) - psutil.Process().memory_info().rss)
