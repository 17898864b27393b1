"""What NVIDIA's management library knows of a GPU. Each reading is None where the driver does not give it."""

import os
from collections.abc import Callable
from typing import Any

import torch


def _read(device: torch.device, reading: Callable[[Any, Any], float | None]) -> float | None:
    if device.type != "cuda":
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        # By UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES.
        return reading(pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}"))
    except pynvml.NVMLError:
        return None


def process_bytes(device: torch.device) -> float | None:
    """The memory that this process holds, without that of others on the same GPU."""

    def own(nvml: Any, handle: Any) -> float | None:
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return next((each.usedGpuMemory for each in processes if each.pid == os.getpid()), None)

    return _read(device, own)


def energy_joules(device: torch.device) -> float | None:
    """A running total for the whole GPU, whoever used it."""
    return _read(device, lambda nvml, handle: nvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)
