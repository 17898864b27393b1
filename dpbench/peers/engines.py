"""Each engine takes the micro-batches of one logical batch and makes one update, as its own examples do."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dpbench.peers.packages import package_of

Batch = dict[str, Tensor]
Update = Callable[[list[Batch]], None]


@dataclass
class Work:
    """Afterwards `.grad` holds the sum of the clipped gradients plus noise, not yet divided by the batch size."""

    model: Any
    losses: Callable[[Batch], Tensor]
    optimizer: torch.optim.Optimizer
    batch_size: int
    max_norm: float
    noise_multiplier: float
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext


def stock_torch(work: Work) -> Update:
    def update(batches: list[Batch]) -> None:
        work.optimizer.zero_grad()
        for batch in batches:
            work.losses(batch).sum().backward()
        work.optimizer.step()

    return update


def opacus(work: Work, ghost: bool = False) -> Update:
    package_of("opacus")
    from opacus import grad_sample, optimizers
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    _use_linear_layers(work.model)
    _avoid_in_place(work.model)
    _avoid_channels_last(work.model)
    options = {
        "noise_multiplier": work.noise_multiplier,
        "max_grad_norm": work.max_norm,
        "expected_batch_size": work.batch_size,
        "loss_reduction": "sum",
    }
    loss_of: Callable[[Batch], Any]
    if ghost:
        module = grad_sample.GradSampleModuleFastGradientClipping(
            work.model, loss_reduction="sum", max_grad_norm=work.max_norm, strict=False
        )
        optimizer = optimizers.DPOptimizerFastGradientClipping(work.optimizer, **options)
        loss_of = DPLossFastGradientClipping(module, optimizer, lambda batch: work.losses(batch), "sum")
    else:
        grad_sample.GradSampleModule(work.model, loss_reduction="sum", strict=False)
        optimizer = optimizers.DPOptimizer(work.optimizer, **options)
        loss_of = lambda batch: work.losses(batch).sum()  # noqa: E731

    def update(batches: list[Batch]) -> None:
        for number, batch in enumerate(batches, start=1):
            optimizer.zero_grad(set_to_none=True)
            optimizer.signal_skip_step(number < len(batches))
            loss_of(batch).backward()
            optimizer.step()

    return update


def _use_linear_layers(model: nn.Module) -> None:
    """Opacus has fast rules for nn.Linear, and only a general slow one for GPT-2's transposed twin of it."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            layer.weight.data = layer.weight.data.T.contiguous()
            linear.weight, linear.bias = layer.weight, layer.bias
            model.set_submodule(name, linear)


class _Copy(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.clone()


def _avoid_in_place(model: nn.Module) -> None:
    """Opacus's hooks forbid changing a layer's output in place, as ReLUs and torchvision's residual blocks do."""
    for layer in list(model.modules()):
        if isinstance(layer, nn.ReLU):
            layer.inplace = False
        if last := {"BasicBlock": "bn2", "Bottleneck": "bn3"}.get(type(layer).__name__):
            setattr(layer, last, nn.Sequential(getattr(layer, last), _Copy()))


def _avoid_channels_last(model: nn.Module) -> None:
    """Opacus gives wrong gradients for a convolution in that layout."""
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())


def fastdp(work: Work) -> Update:
    library = package_of("fastdp")
    # Only the "origin" parameters get plain gradients, which must still reach every layer.
    trainable = [name for name, parameter in work.model.named_parameters() if parameter.requires_grad]
    tables = [f"{name}.weight" for name, layer in work.model.named_modules() if isinstance(layer, nn.Embedding)]
    everything = len(trainable) == len(list(work.model.parameters()))
    origins = tables or [name for name in trainable if not name.endswith(("cls_token", "position_embeddings"))][:1]
    # Its replacement of the models' forward methods fails on current transformers; explicit positions do its job.
    with patch.object(library.transformers_support, "forward_swapper"), redirect_stdout(io.StringIO()):
        library.PrivacyEngine(
            work.model,
            batch_size=work.batch_size,
            sample_size=work.batch_size,
            epochs=1,
            max_grad_norm=work.max_norm,
            noise_multiplier=work.noise_multiplier,
            clipping_fn="Abadi",
            clipping_mode="MixOpt",
            clipping_style="all-layer",
            loss_reduction="sum",
            origin_params=origins if everything else None,
        ).attach(work.optimizer)

    def update(batches: list[Batch]) -> None:
        with work.autocast(), redirect_stdout(io.StringIO()):  # its backward hooks multiply tensors of both precisions
            stock_torch(work)(batches)

    return update


ENGINES: dict[str, Callable[[Work], Update]] = {
    "torch": stock_torch,
    "opacus": opacus,
    "opacus-ghost": lambda work: opacus(work, ghost=True),
    "fastdp": fastdp,
}
