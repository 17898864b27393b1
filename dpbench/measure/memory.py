"""Peak memory. Each figure names its quantity, and is None where it cannot be read."""

from contextlib import suppress
from pathlib import Path

import torch

from dpbench.machine import peak_resident_bytes


def forget_peak(device: torch.device) -> None:
    """Building a model can take more than a light step on it."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> dict[str, int | str | None]:
    if device.type == "cuda":
        return {
            "peak_memory_bytes": torch.cuda.max_memory_allocated(device),
            "peak_memory_kind": "CUDA allocator",
            "peak_resident_bytes": peak_resident_bytes(),
        }
    return {"peak_memory_bytes": peak_resident_bytes(), "peak_memory_kind": "resident set"}
