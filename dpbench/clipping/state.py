"""Keeps the examples out of a model's parameters and buffers, which are released without further noise."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from dpbench.clipping.escapes import question_is_harmless
from dpbench.clipping.operations import Operation
from dpbench.clipping.provenance import ORIGIN_ATTRIBUTE, Provenance, get_origin, get_storage
from dpbench.errors import UsageError


class ModelState:
    """The parameters and buffers of `model` as they are before a batch's forward passes."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.modules = model, list(model.named_modules())
        self._entries = {(path, name): (tensor, tensor._version) for path, _, name, tensor in self._iterate_tensors()}
        self.keys_by_storage = {tensor.untyped_storage(): key for key, (tensor, _) in self._entries.items()}
        self.has_read_examples = False  # into Python, from where a value can be written back untracked

    def is_parameter(self, key: tuple[str, str]) -> bool:
        return isinstance(self._entries[key][0], nn.Parameter)

    def require_unchanged(self) -> None:
        """Refuse a tensor that was modified, or rebound to a value derived from examples; undo the rebinding."""
        changed_keys = []
        for path, module, name, tensor in list(self._iterate_tensors()):
            original, version = self._entries.get((path, name), (None, None))
            is_modified = tensor is original and tensor._version != version
            if get_origin(tensor) is not None or is_modified or self._may_hold_read_value(module, name, tensor):
                changed_keys.append((path, name))
                if tensor is not original:
                    setattr(module, name, original)
        if changed_keys:
            raise make_write_error(".".join(changed_keys[0]))

    def _may_hold_read_value(self, module: nn.Module, name: str, tensor: Tensor) -> bool:
        """Whether a pass that read examples into Python gave new storage to a tensor that is saved with the model."""
        is_saved = name not in module._non_persistent_buffers_set
        return self.has_read_examples and is_saved and tensor.untyped_storage() not in self.keys_by_storage

    def _iterate_tensors(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        for path, module in self.modules:
            for name, tensor in chain(module._buffers.items(), module._parameters.items()):
                if tensor is not None and tensor.layout is torch.strided:
                    yield path, module, name, tensor


class StateGuard(Provenance):
    """Tracks provenance through one pass, and refuses a write to the model's state before it happens."""

    def __init__(self, state: ModelState) -> None:
        super().__init__(state.model)
        self._state = state

    def check_write(self, operation: Operation, written: list[Tensor], origin: object | None) -> None:
        for tensor in written:
            if (key := self._state.keys_by_storage.get(get_storage(tensor))) is None:
                continue
            if operation.name == "embedding_renorm":
                raise make_max_norm_error(".".join(key))
            # `weight.data *= mask`, as in a masked convolution, reads no example and is allowed. Any other write is
            # refused: even one that reads no example counts the passes, and their number depends on the batch.
            may_hold_examples = origin is not None or self._state.has_read_examples
            if may_hold_examples or isinstance(tensor, nn.Parameter) or not self._state.is_parameter(key):
                raise make_write_error(".".join(key))

    def record_read(self, origin: object) -> None:
        super().record_read(origin)
        self._state.has_read_examples |= not question_is_harmless()

    def set_origin(self, tensor: Tensor, origin: object) -> None:
        storage = get_storage(tensor)
        if storage not in self._state.keys_by_storage:  # cuDNN's RNN returns its weights among its results
            setattr(storage, ORIGIN_ATTRIBUTE, origin)


def make_write_error(name: str) -> UsageError:
    return UsageError(
        f"the forward pass writes into {name.lstrip('.')}, which is released with the model and which no noise "
        "protects; update it between steps, from the weights or from public data only"
    )


def make_max_norm_error(name: str) -> UsageError:
    return UsageError(
        f"an embedding's max_norm renormalizes the rows of {name.lstrip('.')} that a batch looks up, which reveals "
        "them; set max_norm=None, and call weight.data.renorm_(norm_type, 0, max_norm) before each step and at the end"
    )
