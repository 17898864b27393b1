"""Which example each element of a tensor belongs to.

The label sits on the storage: element k belongs to example (k // stride) mod B. Views therefore need no rules.
A tensor without a label is shared: it holds nothing that came from the examples.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor


class Axis(NamedTuple):
    """Along `dim`, the examples take turns, with `run` consecutive indices each."""

    dim: int
    run: int
    examples: int

    def split(self, tensor: Tensor) -> Tensor:
        """[..., n, ...] to [B, ..., n / B, ...]: each example's part, in the shape that it would have alone."""
        parts = tensor.unflatten(self.dim, (-1, self.examples, self.run)).movedim(self.dim + 1, 0)
        return parts.flatten(self.dim + 1, self.dim + 2)

    def join(self, parts: Tensor) -> Tensor:
        """Undoes `split`."""
        return parts.unflatten(self.dim + 1, (-1, self.run)).movedim(0, self.dim + 1).flatten(self.dim, self.dim + 2)


class Lost(NamedTuple):
    """Came from the examples in a way that cannot be followed, or (`mixed`) that is known to combine them."""

    reason: str
    mixed: bool = False


CUT = Lost("a view that cuts across the examples")


class Owners:
    def __init__(self, examples: int) -> None:
        self.examples = examples
        self._labels: WeakKeyDictionary[torch.UntypedStorage, int | Lost] = WeakKeyDictionary()
        self.countings: WeakSet[torch.UntypedStorage] = WeakSet()  # those that hold 0, 1, ..., B − 1

    def of(self, tensor: Tensor) -> Axis | Lost | None:
        if tensor.layout != torch.strided:
            return Lost("a sparse tensor")
        label = self._labels.get(tensor.untyped_storage())
        if not isinstance(label, int):
            return label
        if not tensor.numel():
            return None
        # One dimension must walk through all the examples, and the others together must stay inside one.
        period, axis = label * self.examples, None
        reach = tensor.storage_offset() % period
        for dim, (size, step) in enumerate(zip(tensor.shape, tensor.stride())):
            if size == 1 or step % period == 0:
                continue
            if axis is None and label % step == 0 and size * step % period == 0:
                axis = Axis(dim, label // step, self.examples)
                reach += label - step
            else:
                reach += (size - 1) * step
        return axis if axis and reach < label else CUT

    def mark(self, tensor: Tensor, owner: Axis | Lost) -> None:
        if tensor.layout != torch.strided or not tensor.numel():
            return
        storage = tensor.untyped_storage()
        if isinstance(owner, Lost):
            self._labels[storage] = owner
            return
        self._labels.setdefault(storage, tensor.stride(owner.dim) * owner.run or CUT)
        if self.of(tensor) != owner:  # a write into part of a tensor that is laid out otherwise
            self._labels[storage] = CUT

    def counting_dim(self, index: Tensor) -> int | None:
        """The dimension along which `index` counts the examples off, as in `x[torch.arange(B), last]`."""
        moving = [dim for dim in range(index.ndim) if index.shape[dim] > 1 and index.stride(dim)]
        counts = index.untyped_storage() in self.countings and [index.shape[dim] for dim in moving] == [self.examples]
        return moving[0] if counts else None
