"""Worst-case bounds on the rounding errors of a clipped gradient. docs/clipping-bound.md derives them.

A `terms` tensor is [4, B] in float64. Its rows add up over parameters, and are indexed by the constants below.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

# The computed squared norm, a bound on its error, and squared bounds on the two errors of the weighted sum.
SQUARED_NORM, NORM_ERROR, OPERAND_ERROR, ACCUMULATION_ERROR = range(4)
MAX_CONTRIBUTION = 1.001  # in clipping norms
BOUND_TOLERANCE = 1.0008  # the rest of MAX_CONTRIBUTION covers dense norms and the clipping factor
TF32_ROUNDOFF = 2.0**-10  # tensor cores may truncate an operand
FULL_PRECISION = ("none", "ieee")  # values of torch's fp32_precision settings


def get_unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def bound_relative_error(rounding_count: int, dtype: torch.dtype) -> float:
    """Return an upper bound on (1 + u)ⁿ − 1, for n = `rounding_count` and the unit roundoff u of `dtype`."""
    return math.expm1(rounding_count * get_unit_roundoff(dtype))


def bound_norm(terms: Tensor) -> Tensor:
    """Return an upper bound [B] on the norm of what each example adds to the sum at a clipping factor of 1."""
    largest_squared_norm = (terms[SQUARED_NORM] + terms[NORM_ERROR]).clamp(min=0)
    return largest_squared_norm.sqrt() + terms[OPERAND_ERROR:].sqrt().sum(0)


@cache
def has_bfloat16_tensor_cores(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 matrices with a float32 result."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def uses_tf32(device: torch.device, dtype: torch.dtype) -> bool:
    enabled = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision not in FULL_PRECISION
    return enabled and dtype == torch.float32


def bound_matmul_error(length: int, device: torch.device, dtype: torch.dtype) -> float:
    """Return a bound on the error of an inner product x · y of `length` terms in a matmul, relative to ‖x‖‖y‖."""
    if not uses_tf32(device, dtype):
        return bound_relative_error(length, dtype)
    return (1 + TF32_ROUNDOFF) ** 2 * (1 + bound_relative_error(2 * length, dtype)) - 1


@contextmanager
def use_full_cpu_precision() -> Iterator[None]:
    """Stop oneDNN from rounding float32 operands, which `torch.set_float32_matmul_precision` can allow."""
    backends = torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv  # type: ignore[attr-defined]
    reduced = [
        (backend, backend.fp32_precision) for backend in backends if backend.fp32_precision not in FULL_PRECISION
    ]
    for backend, _ in reduced:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in reduced:
            backend.fp32_precision = "none"  # which inherits the global setting
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def has_deterministic_backward(device: torch.device) -> bool:
    """Return whether `use_deterministic_backward` makes two backward passes on `device` agree bit for bit."""
    return device.type == "cpu"


@contextmanager
def use_deterministic_backward(device: torch.device) -> Iterator[None]:
    """Stop the CPU's threads from accumulating in a varying order, as the backward pass of indexing does."""
    if not has_deterministic_backward(device) or torch.are_deterministic_algorithms_enabled():
        yield
        return
    options: Any = torch.utils.deterministic
    fills_memory, options.fill_uninitialized_memory = options.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        options.fill_uninitialized_memory = fills_memory
