"""The processes of a data-parallel run. Without a process group there is one, and nothing is sent."""

import torch.distributed as dist
from torch import Tensor, nn


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def from_first[T](value: T) -> T:
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def agree(value: object) -> bool:
    """Every rank gets the same answer, so that all of them can stop together."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return all(each == value for each in values)


def add_up(tensor: Tensor) -> None:
    if count() > 1:
        dist.all_reduce(tensor)


def copy_from_first(model: nn.Module) -> None:
    """All but the shards, which are each rank's own."""
    if count() > 1:
        for tensor in (*model.parameters(), *model.buffers()):
            if not hasattr(tensor, "device_mesh"):
                dist.broadcast(tensor.detach(), 0)
