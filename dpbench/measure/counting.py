"""Counts what really runs: the FLOPs of its products, and the bytes of its tensors. Both are the same on every run."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from dpbench.kernels import Interceptor

aten = torch.ops.aten


def storage_bytes(tensors: Iterable[Any]) -> int:
    return sum(storage.nbytes() for storage in {each.untyped_storage() for each in tensors if isinstance(each, Tensor)})


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    packet = func.overloadpacket
    if packet is aten.convolution_backward:  # torch's own count ignores groups in the weight's gradient
        gradient, inputs, weight = args[:3]
        transposed, wanted = args[7], args[10]
        return 2 * (inputs if transposed else gradient).numel() * weight[0].numel() * sum(wanted[:2])
    if func._overloadname.startswith("dtype") and packet in (
        aten.mm,
        aten.addmm,
        aten.bmm,
    ):  # torch's count fails there
        return 2 * result.numel() * args[packet is aten.addmm].shape[-1]
    if packet in flop_registry:
        return flop_registry[packet](*args, **kwargs, out_val=result)
    if packet.__name__ == "_linear_pointwise":
        return 2 * result.numel() * args[0].shape[-1]
    if packet is aten._scaled_dot_product_flash_attention_for_cpu:
        return 4 * args[0].numel() * args[1].shape[-2]
    if packet is aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return 10 * args[1].numel() * args[2].shape[-2]
    return 0


class Counter(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.flops = self._live = self._peak = 0

    def restart(self) -> None:
        self.flops, self._peak = 0, self._live

    @property
    def transient_bytes(self) -> int:
        """The peak since `restart`, less what is still held now."""
        return self._peak - self._live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.flops += _flops(func, args, kwargs or {}, result)
        for storage in _storages(result) - _storages((args, kwargs)):
            self._live += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self._peak = max(self._peak, self._live)
        return result

    def _release(self, size: int) -> None:
        self._live -= size


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return {each.untyped_storage() for each in tensors if each.layout == torch.strided and not each.is_meta}
