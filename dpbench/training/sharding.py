"""Spreads a frozen base over the ranks, with FSDP2."""

from collections.abc import Iterator

import torch
from torch import nn

from dpbench.errors import UsageError
from dpbench.training import ranks


def shard(model: nn.Module, device: torch.device | str = "cpu") -> None:
    """Moves `model` to `device`, where each rank keeps a share of the frozen weights of its repeated blocks.

    What trains, and what is outside the blocks, stays whole on every rank. The ranks must hold the same weights.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    blocks = [block for block in _blocks(model) if not all(each.requires_grad for each in block.parameters())]
    if ranks.count() == 1:
        raise UsageError("sharding needs several processes; start them with torchrun")
    if not blocks:
        raise UsageError("the model has no list of blocks with frozen weights to shard; use lora, bitfit or adapter")
    mesh = init_device_mesh(torch.device(device).type, (ranks.count(),))
    for block in blocks:  # one at a time, so that the whole never has to fit
        trainable = {each for each in block.to(device).parameters() if each.requires_grad}
        fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=trainable)
    model.to(device)


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(parameter, "device_mesh") for parameter in model.parameters())


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        listed = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if listed else _blocks(child)
