"""Taint tracking across forward passes: which pass's examples each tensor derives from.

The origin is an attribute of the storage, so it covers every view, wherever the caller keeps it. A tensor from an
earlier pass is stale. It may feed a metric, but it must not reach the losses or be read into Python during a pass.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import ReferenceType, WeakValueDictionary, ref

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from dpbench.clipping.escapes import running_module, tensors_in
from dpbench.clipping.operations import Operation, describe_operation
from dpbench.errors import UsageError
from dpbench.kernels import Interceptor

ORIGIN_ATTRIBUTE = "_dpbench_origin"
OVERWRITING_OPERATIONS = {"copy", "fill", "zero"}  # in place, these do not read their first argument

# By id, the tensors that derive from examples and were alive when their forward pass ended.
_live_tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class Stale(NamedTuple):
    """The origin of a result computed from an earlier pass's tensor. `location` is the module that computed it."""

    location: str | None


def get_storage(tensor: Tensor) -> Any:
    """Return the object that carries the origin: the storage, or the tensor itself if it is sparse."""
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def get_origin(tensor: Tensor) -> object | None:
    """Return the token of the pass that `tensor` derives from, `Stale`, or None if it derives from no example."""
    return getattr(get_storage(tensor), ORIGIN_ATTRIBUTE, None)


class Provenance(Interceptor):
    """Propagates origins through the operations of one forward pass of `model`, or outside any pass if it is None."""

    def __init__(self, model: nn.Module | None) -> None:
        super().__init__()
        self.has_read_examples = False  # whether a value of this pass's examples was read into Python
        self.results: list[ReferenceType[Tensor]] = []
        self._model = model
        self._token = object()
        self._stale_read: Stale | None = None

    def copy_input(self, tensor: Tensor) -> Tensor:
        """Return a copy of a batch's `tensor` that has this pass as its origin. The caller's tensor gets none."""
        with torch._C.DisableTorchFunctionSubclass():
            copy = tensor.clone(memory_format=torch.preserve_format)
        setattr(get_storage(copy), ORIGIN_ATTRIBUTE, self._token)
        self.results.append(ref(copy))
        return copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run_operation(func, describe_operation(func), args, kwargs or {})

    def run_operation(self, func: Any, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A view shares the origin of its storage, but a sparse tensor has no storage.
        if operation.moves_no_data and not (func.is_view and args[0].layout is not torch.strided):
            return func(*args, **kwargs)
        written: list[Tensor] = []
        if operation.written:
            arguments = operation.bind_arguments(args, kwargs)
            written = [tensor for name in operation.written for tensor in tensors_in(arguments[name])]
        inputs = (*args, *kwargs.values()) if kwargs else args
        overwritten = _find_overwritten(operation, args, kwargs) if written else None
        if overwritten is not None:
            inputs = (*args, *(kwargs | {"out": None}).values()) if "out" in kwargs else args[1:]
        origin = self._merge_origins(inputs)
        if written:
            self.check_write(operation, written, origin)
        result = func(*args, **kwargs)
        if origin is None:
            if overwritten is not None:
                setattr(get_storage(overwritten), ORIGIN_ATTRIBUTE, None)
            return result
        outputs = [result, *written] if isinstance(result, Tensor) else [*tensors_in(result), *written]
        for tensor in outputs:
            self.set_origin(tensor, origin)
        for tensor in written:
            self.results.append(ref(tensor if tensor._base is None else tensor._base))
        if not outputs and result is not None:
            self.record_read(origin)
        return result

    def check_write(self, operation: Operation, written: list[Tensor], origin: object | None) -> None:
        """Called before `operation` modifies the tensors in `written`; a subclass may refuse it."""

    def set_origin(self, tensor: Tensor, origin: object) -> None:
        setattr(get_storage(tensor), ORIGIN_ATTRIBUTE, origin)

    def note_exit(self, tensor: Tensor, how: str) -> None:
        """Record that `tensor` is read without a dispatched operation, as by `tolist`."""
        if "hook" not in how and (origin := self._merge_origins([torch.func.debug_unwrap(tensor)])):
            self.record_read(origin)

    def register_results(self) -> None:
        """At the end of the pass, register its live tensors for `track_retained_tensors`."""
        for reference in self.results:
            if (tensor := reference()) is not None:
                _live_tensors[id(tensor)] = tensor
        self.results.clear()

    def require_no_stale_use(self, losses: Tensor) -> None:
        if isinstance(origin := self._merge_origins([losses]), Stale):
            raise UsageError(
                f"{origin.location} computes the loss from a tensor derived from an earlier batch, so examples mix and "
                "clipping cannot bound one example's effect; use a constant or a statistic of public data"
            )
        if self._stale_read:
            raise UsageError(
                f"{self._stale_read.location} reads a tensor derived from an earlier batch into Python, where examples "
                "may mix undetected; if it is only logged, read it outside loss_fn and the model"
            )

    def _merge_origins(self, values: Iterable[Any]) -> object | None:
        merged = None
        for value in values:
            if isinstance(value, Tensor):
                origin = get_origin(value)
            elif isinstance(value, list | tuple):
                origin = self._merge_origins(value)
            else:
                continue
            if origin is self._token:
                merged = origin
            elif isinstance(origin, Stale) and origin.location:
                return origin
            elif origin is not None:
                return Stale(None if self._model is None else running_module(self._model))
        return merged

    def record_read(self, origin: object) -> None:
        if isinstance(origin, Stale):
            self._stale_read = origin
        else:
            self.has_read_examples = True


def _find_overwritten(operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the tensor whose whole storage `operation` replaces without reading it, such as a reused workspace."""
    target = kwargs.get("out", args[0] if operation.name in OVERWRITING_OPERATIONS else None)
    if not isinstance(target, Tensor) or target.layout is not torch.strided:
        return None
    return target if target.is_contiguous() and target.nbytes == target.untyped_storage().nbytes() else None


class RetainedTensor(Tensor):
    """The class of a tensor that derives from examples and outlives its pass. It behaves as a plain tensor.

    No dispatch mode is active between steps, so this class propagates the origin there.
    """

    derivation_count = 0  # operations outside a pass that have returned or modified such a tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(mode, Provenance) for mode in _get_current_dispatch_mode_stack()):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # As plain tensors, the operands print, pickle and copy as usual.
        operands = [tensor for tensor in tensors_in([args, list(kwargs.values())]) if type(tensor) is cls]
        for tensor in operands:
            tensor.__class__ = Tensor  # type: ignore[assignment]
        try:
            with torch._C.DisableTorchFunctionSubclass(), Provenance(None) as provenance:
                result = func(*args, **kwargs)
            outputs = [*tensors_in(result), *(reference() for reference in provenance.results)]
            cls.derivation_count += _convert_to_retained(outputs) > 0
        finally:
            for tensor in operands:
                tensor.__class__ = cls
        return result


@contextmanager
def track_retained_tensors() -> Iterator[None]:
    """On exit, when the passes' graphs have been freed, convert the tensors that the caller has kept."""
    try:
        yield
    finally:
        _convert_to_retained(list(_live_tensors.values()))
        _live_tensors.clear()


def _convert_to_retained(tensors: list[Any]) -> int:
    """Return the number of tensors converted."""
    derived = [tensor for tensor in tensors if type(tensor) is Tensor and get_origin(tensor) is not None]
    for tensor in derived:
        tensor.__class__ = RetainedTensor
    return len(derived)
