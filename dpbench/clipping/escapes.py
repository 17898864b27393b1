"""The ways in which the examples can act without passing through a tensor operation."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

READ = "a value that is read out of a tensor"
POINTERS = (
    Tensor.data_ptr,
    getattr(Tensor, "const_data_ptr", Tensor.data_ptr),  # the torch of a GPU image may lack it
    vars(Tensor)["__cuda_array_interface__"].__get__,
)
# Each reads its tensors past the dispatcher: always, or when a constructor such as `torch.Tensor([...])` calls it.
UNSEEN: dict[Any, str] = {
    Tensor.tolist: "`tolist`",
    Tensor.numpy: "`numpy`",
    Tensor.__array__: "a conversion to NumPy",
    Tensor.__dlpack__: "a conversion by DLPack",
    Tensor.register_hook: "a gradient hook",
    **dict.fromkeys(POINTERS, "a kernel that reads a tensor's memory"),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), "a tensor that is printed"),
    **dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), "a Python function that is applied to each element"),
    **dict.fromkeys((Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__, Tensor.__bool__), READ),
}
# These make a tensor of a list, and read the tensors in it as numbers.
CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
SPLITS = {torch.tensor_split, Tensor.tensor_split}  # which read where to split
WATCHED = {*UNSEEN, *CONSTRUCTORS, *INDEXING, *SPLITS}
# transformers asks here whether a batch has any padding, or is valid, only to skip work or to warn.
HARMLESS_QUESTIONS = ("transformers.masking_utils", "transformers.modeling_utils", "transformers.utils.")
GATHERS_SHARDS = "torch.distributed.fsdp."  # its hooks fetch weights, and leave the gradients as they are


class Exits(TorchFunctionMode):
    """Calls `report` for each tensor read past the dispatcher, and appends each returned tensor to `results`."""

    def __init__(self, report: Callable[[Tensor, str], None], results: list[ReferenceType[Tensor]]) -> None:
        super().__init__()
        self._report, self._results = report, results

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in WATCHED:
            for tensor in _read_by(func, args, kwargs or {}):
                self._report(tensor, UNSEEN.get(func, READ))
        result = func(*args, **kwargs or {})
        if type(result) is Tensor:
            self._results.append(ref(result))
        elif isinstance(result, tuple):
            self._results.extend([ref(each) for each in result if type(each) is Tensor])
        return result


def _read_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    if func in INDEXING:
        return _listed(args[1] if isinstance(args[1], tuple) else args[1:2])
    if func in CONSTRUCTORS:
        return _listed([*args, *kwargs.values()])
    if func in SPLITS:
        return tensors_in([args[1:], kwargs.get("tensor_indices_or_sections")])
    excused = question_is_harmless() if func is Tensor.__bool__ else _caller().startswith(GATHERS_SHARDS)
    return tensors_in(() if excused else args)


def _listed(values: Sequence[Any]) -> Iterator[Tensor]:
    return tensors_in([each for each in values if not isinstance(each, Tensor)])


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Sequence) and not isinstance(value, str):
        for each in value:
            if type(each) not in (int, float):  # a long list of numbers would start a generator for each
                yield from tensors_in(each)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _caller() -> str:
    modules = (frame.f_globals.get("__name__", "") for frame in _frames())
    return next((name for name in modules if name not in (__name__, "torch.overrides", "torch._tensor")), "")


def question_is_harmless() -> bool:
    """For a yes-or-no question that the running code is asking about the whole batch."""
    modules = (frame.f_globals.get("__name__", "") for frame in _frames())
    askers = (name for name in modules if not name.startswith(("torch.", "dpbench.clipping.", "dpbench.kernels")))
    return next(askers, "").startswith(HARMLESS_QUESTIONS)


def running_module(model: nn.Module) -> str:
    """The name of the innermost module that is running."""
    for frame in _frames():
        if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            name = next((name for name, each in model.named_modules() if each is module), "")
            return f"{name or 'the model'} ({type(module).__name__})"
    return "the loss function"
