"""Validation of the arguments of `Clipper` and `Trainer`. Messages name a wrong type and never quote a value of it."""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from types import UnionType
from typing import Any

from torch import Tensor, nn

from dpbench.errors import UsageError


def require_type(name: str, value: object, expected_type: type | UnionType, description: str) -> None:
    if not isinstance(value, expected_type):
        raise UsageError(f"{name} must be {description}, not a {type(value).__name__}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, int) or value not in (False, True):
        raise UsageError(f"{name} must be True or False, not {value!r}")


def require_size(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise UsageError(f"{name} must be a number of at least 0, not {value!r}")


def require_scale(scale: object) -> None:
    if isinstance(scale, Tensor) and not scale.ndim:
        scale = scale.item()
    require_type("scale", scale, Real, "a number")
    if not math.isfinite(scale):  # type: ignore[arg-type]
        raise UsageError(f"scale must be finite, not {scale}")


def require_loss_function(loss_fn: object) -> None:
    if not callable(loss_fn) or not accepts_arguments(
        loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn, 2
    ):
        raise UsageError(f"loss_fn must be callable as loss_fn(model, batch); this {type(loss_fn).__name__} is not")
    if isinstance(loss_fn, nn.modules.loss._Loss) and type(loss_fn).__module__.startswith("torch."):
        raise UsageError(
            f"loss_fn is called as loss_fn(model, batch), but {type(loss_fn).__name__} takes an input and a target; "
            "call it, with reduction='none', from a function that runs the model"
        )


def accepts_arguments(function: Callable[..., Any], argument_count: int, follow_wrapped: bool = False) -> bool:
    """Return whether `function` can be called with `argument_count` positional arguments."""
    try:
        inspect.signature(function, follow_wrapped=follow_wrapped).bind(*[None] * argument_count)
    except TypeError:
        return False
    except ValueError:  # a built-in function may have no signature
        return True
    return True
