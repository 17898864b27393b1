"""Faster kernels for the same operations. Private and non-private steps both run on them."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)

aten = torch.ops.aten
# Below these sizes a call's set-up costs more than it saves.
LEAST_MULTIPLICATIONS = 2**21
LEAST_DRAWS = 2**13


@cache
def fused() -> Any:
    """The GPU's kernels. Triton comes only with torch's CUDA builds."""
    return import_module("dpbench.fused")


class Interceptor(TorchDispatchMode):
    """A dispatch mode for eager code: without this, torch wraps every call to hide it from the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class CpuKernels(Interceptor):
    """With `casts`, it also keeps autocast's copies of frozen parameters there, for as long as the caller likes."""

    def __init__(self, casts: dict[Any, Tensor] | None) -> None:
        super().__init__()
        self._casts = casts
        self._kernels: dict[Any, Any] = {aten.bernoulli_.float: _bernoulli}
        if casts is not None:
            self._kernels[aten._to_copy.default] = self._cast
        if onednn_is_faster():
            self._kernels |= {aten.mm.default: _mm, aten.addmm.default: _addmm, aten.bmm.default: _bmm}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = self._kernels.get(func)
        result = kernel(*args, **kwargs or {}) if kernel else None
        return func(*args, **kwargs or {}) if result is None else result

    def _cast(self, tensor: Tensor, **options: Any) -> Tensor | None:
        if not isinstance(tensor, nn.Parameter) or tensor.requires_grad or options != {"dtype": torch.bfloat16}:
            return None
        assert self._casts is not None
        if (tensor, tensor._version) not in self._casts:
            self._casts[tensor, tensor._version] = tensor.to(torch.bfloat16)
        return self._casts[tensor, tensor._version]


def fast_kernels(device: torch.device, casts: dict[Any, Tensor] | None = None) -> AbstractContextManager[Any]:
    if device.type == "cuda":  # Triton runs on the current device, whichever a tensor is on
        return torch.cuda.device(device)
    if device.type != "cpu" or any(isinstance(mode, CpuKernels) for mode in _get_current_dispatch_mode_stack()):
        return nullcontext()
    return CpuKernels(casts)


def suspend_cpu_kernels() -> AbstractContextManager[Any]:
    """For a run of small operations, which would gain nothing and pay for a Python dispatch each."""
    return _pop_mode_temporarily() if isinstance(_get_current_dispatch_mode(), CpuKernels) else nullcontext()


@cache
def onednn_is_faster() -> bool:
    """Whether oneDNN beats the default float32 product, as it does twofold on AMD's Zen 5."""
    if not torch.backends.mkldnn.is_available():
        return False
    left, right = torch.ones(256, 768, dtype=torch.float32), torch.ones(768, 768, dtype=torch.float32)

    def seconds(product: Callable[[Tensor, Tensor], Tensor]) -> float:
        start = time.perf_counter()
        product(left, right)
        return time.perf_counter() - start

    with torch.autocast("cpu", enabled=False), torch.utils._python_dispatch._disable_current_modes():
        onednn, default = map(min, zip(*[(seconds(_onednn), seconds(torch.mm)) for _ in range(12)]))
    return 1.15 * onednn < default


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN reads either dense layout in place, but falls to a reference loop on any other strides.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    rows, inner = left.shape[-2:]
    return (
        left.dtype == right.dtype == torch.float32
        and left.is_cpu
        and left.layout == right.layout == torch.strided
        and rows * inner * right.shape[-1] >= LEAST_MULTIPLICATIONS
    )


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    return _onednn(left, right) if _suits_onednn(left, right) else None


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Tensor | None:
    if scales or bias.shape != right.shape[1:] or not _suits_onednn(left, right):
        return None
    return _onednn(left, right, bias.contiguous())


def _bmm(left: Tensor, right: Tensor) -> Tensor | None:
    if (
        not len(left)
        or not _suits_onednn(left, right)
        or left.shape[-1] < 128
        or left[0].numel() * right.shape[-1] < 4 * LEAST_MULTIPLICATIONS
    ):
        return None
    return torch.stack([_onednn(*pair) for pair in zip(left, right)])


def _bernoulli(mask: Tensor, p: float = 0.5, generator: torch.Generator | None = None) -> Tensor | None:
    """Dropout's mask from raw random bits. They are seeded from torch's generator, so a recomputation repeats them."""
    if mask.numel() < LEAST_DRAWS or not mask.is_cpu or not 0 < p < 1:
        return None
    seed = torch.empty(4, dtype=torch.int64).random_(generator=generator).tolist()
    bits = np.random.SFC64(seed).random_raw((mask.numel() + 1) // 2).view(np.uint32)[: mask.numel()]
    return mask.copy_(torch.from_numpy((bits < int(p * 2**32)).view(np.uint8)).view(mask.shape))
