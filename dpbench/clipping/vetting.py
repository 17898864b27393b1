"""Looks for what the tape cannot see: a dependence on the batch's size, or on an example's place in it."""

from collections.abc import Hashable
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from dpbench.clipping.backward import Backward
from dpbench.clipping.batches import Batch, LossFn, count_examples, select_examples
from dpbench.clipping.forward import compute_losses, device_of, watch
from dpbench.clipping.norms import Chooser, bound_squared_norms
from dpbench.clipping.state import ModelState, StateGuard
from dpbench.errors import UsageError
from dpbench.generators import secret_randomness, serialize_python_generators
from dpbench.kernels import Interceptor
from dpbench.privacy.keys import Key

# Relative gaps that rounding explains. A GPU's float32 convolutions keep ten bits by default.
ROUNDING, GPU_ROUNDING, HALF_ROUNDING = 2e-4, 0.02, 0.2
CPU_REPETITION_TOLERANCE = 1e-6  # relative, between two passes on the same input
NORMS_ARE_COARSER = 5  # rounding can flip a ReLU


class Unrandom(Interceptor):
    """Gives every draw one value, so that an example meets the same dropout and noise wherever it stands."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        named = dict(zip((each.name for each in func._schema.arguments), args)) | (kwargs or {})
        if name == "native_dropout":
            return func(args[0], 0.0, *args[2:])
        if "dropout_p" in named:
            return func(**named | {"dropout_p": 0.0})
        result = func(*args, **kwargs or {})
        if name.startswith("bernoulli"):
            return result.fill_(1)
        if name.startswith("randint"):
            return result.fill_(named.get("low", 0))
        return result.fill_(0.5) if name.removesuffix("_like") in ("rand", "randn", "normal_", "uniform_") else result


def gap(model: nn.Module, loss_fn: LossFn, batch: Batch, trainable: dict[Tensor, str] | None) -> float | None:
    """The largest relative change of an example's loss when it runs alone; zero if rounding explains it.

    Given the `trainable` parameters of a batch on the fast path, also that of its gradient's norm when the batch is
    reversed. None if randomness from outside torch hides the answer.
    """
    device = next(model.parameters()).device
    halves = any(each.dtype in (torch.bfloat16, torch.float16) for each in chain(batch.values(), model.parameters()))
    rounding = GPU_ROUNDING if device.type == "cuda" else ROUNDING

    def observe(order: list[int], with_norms: bool) -> tuple[Tensor, Tensor]:
        nonlocal rounding
        with torch.autocast(device.type, enabled=halves and torch.is_autocast_enabled(device.type)):
            tape, losses = watch(model, loss_fn, select_examples(batch, order))
        rounding = HALF_ROUNDING if tape.coarse else rounding
        squares = [torch.zeros(len(order), device=device)]
        if with_norms and trainable and not (backward := Backward(losses, tape, trainable)).uncovered:
            chooser = Chooser("auto", len(order), spare_bytes=0)
            with torch.autocast(device.type, enabled=False):
                backward.run(
                    lambda parameter, gradients: squares.append(bound_squared_norms(chooser.choose(gradients)))
                )
        return losses.detach(), torch.stack(squares).sum(0).sqrt()

    order, generator_states = list(range(count_examples(batch))), serialize_python_generators()
    with Unrandom():
        losses, norms = observe(order, with_norms=True)
        found = _relative(torch.cat([observe([index], with_norms=False)[0] for index in order]), losses, floor=0.2)
        if trainable:
            reversed_norms = observe(order[::-1], with_norms=True)[1].flip(0)
            found = max(found, _relative(reversed_norms, norms, floor=1e-12) / NORMS_ARE_COARSER)
        if found <= rounding:
            return 0.0
        if serialize_python_generators() != generator_states:  # a discrete draw could repeat by chance below
            return None
        return found if torch.allclose(observe(order, with_norms=False)[0], losses, equal_nan=True) else None


def require_repeatable_losses(model: nn.Module, loss_fn: LossFn, first: Batch, second: Batch) -> None:
    """Refuse state that is kept in Python numbers or NumPy arrays, where provenance is not tracked.

    If the loss reads a value of its examples into Python, `first` must give the same losses before and after `second`.
    """
    state, device = ModelState(model), device_of(model)

    def run_pass(batch: Batch) -> tuple[Tensor, bool]:
        guard = StateGuard(state)
        with secret_randomness(Key(b"repetition"), device), Unrandom():
            losses = compute_losses(guard, model, loss_fn, batch)
        state.require_unchanged()
        return losses.detach(), guard.has_read_examples

    losses_before, has_read_examples = run_pass(first)
    if run_pass(second)[1] or has_read_examples:
        tolerance = GPU_ROUNDING if device.type == "cuda" else CPU_REPETITION_TOLERANCE
        if _relative(run_pass(first)[0], losses_before, floor=1e-12) > tolerance:
            raise UsageError(
                "loss_fn reads values of the examples into Python and returns different losses for the same input, so "
                "examples may mix; keep no state between calls (advance a schedule between steps), and draw only from "
                "the global random generators"
            )


def _relative(first: Tensor, second: Tensor, floor: float) -> float:
    return float((first - second).nan_to_num(0, 0, 0).abs().max() / (floor + first.nan_to_num(0, 0, 0).abs().max()))


def identity(value: Any, depth: int = 4) -> Hashable:
    """Tells loss functions apart, yet is the same for a lambda or a partial that is made anew for each batch."""
    parts: list[Any]
    if isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        parts = [value.__func__, str(id(value.__self__))]
    elif isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        return value.__code__, *(identity(each, depth - 1) for each in cells if depth)
    else:
        return value if isinstance(value, bool | str) else callable(value) and id(value)
    return tuple(identity(each, depth - 1) for each in parts if depth)
