"""Bottleneck adapters (Houlsby et al., 2019) and Compacter (Karimi Mahabadi et al., 2021)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpbench.errors import UsageError

BLOCKS = 4  # Compacter's n: the number of Kronecker products, and the side of their shared factors


class Hypercomplex(nn.Module):
    """A linear layer whose weight is Σᵢ Aᵢ ⊗ (sᵢ tᵢᵀ), with the Aᵢ shared by the whole model."""

    def __init__(self, shared: nn.Parameter, inputs: int, outputs: int) -> None:
        super().__init__()
        if inputs % BLOCKS or outputs % BLOCKS:
            raise UsageError(f"Compacter needs tuning.rank and the layers' widths to be multiples of {BLOCKS}")
        self.shared = shared
        self.rows = nn.Parameter(torch.randn(BLOCKS, outputs // BLOCKS))
        self.columns = nn.Parameter(torch.randn(BLOCKS, inputs // BLOCKS) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        blocks = self.rows[:, :, None] * self.columns[:, None, :]
        weight = torch.einsum("iab,ipq->apbq", self.shared, blocks).reshape(len(self.bias), -1)
        return F.linear(inputs, weight, self.bias)


class Adapter(nn.Module):
    """x + up(gelu(down(x))) over the features on `dim`. It starts as the identity."""

    def __init__(self, layer: Callable[[int, int], Any], width: int, rank: int, dim: int) -> None:
        super().__init__()
        self.down, self.up, self.dim = layer(width, rank), layer(rank, width), dim
        nn.init.zeros_(self.up.rows if isinstance(self.up, Hypercomplex) else self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.up(F.gelu(self.down(inputs.movedim(self.dim, -1)))).movedim(-1, self.dim)


def attach_adapters(layers: dict[nn.Module, int], rank: int, compact: bool) -> None:
    """Puts an adapter after each layer, given with its output width. The layers' own parameters keep their names."""
    shared = nn.Parameter(torch.randn(BLOCKS, BLOCKS, BLOCKS) / BLOCKS**0.5)
    make = (lambda inputs, outputs: Hypercomplex(shared, inputs, outputs)) if compact else nn.Linear
    for layer, width in layers.items():
        layer.adapter = Adapter(make, width, rank, dim=1 if isinstance(layer, nn.Conv2d) else -1)
        layer.register_forward_hook(_adapt)


def _adapt(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return layer.adapter(output)
