"""The operation counts of DP-BiTFiT's Table 2 (Bu et al., 2022), summed over the layers that a step runs.

A layer takes B examples of T positions from d features to p. Attention's own products are not in the table.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Layer(NamedTuple):
    b: int
    t: int
    p: int
    d: int
    trains_weight: bool
    trains_bias: bool

    def flops(self, method: str) -> int:
        b, t, p, d = self[:4]
        product, ghost_norm = 2 * b * t * p * d, 2 * b * t * t * (p + d)
        # The table takes book-keeping's extra as nothing, and omits the output gradients of GhostClip's second pass.
        private_weight = {"materialize": product, "ghost": product + ghost_norm}.get(method, 0)
        private_bias = 3 * b * p * (method != "none")
        return (
            2 * product
            + self.trains_weight * (product + private_weight)
            + self.trains_bias * (b * t * p + private_bias)
        )


class PaperFormula:
    """Notes the shape of each linear layer and convolution that runs while it is open."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layers: list[Layer] = []

    def __enter__(self) -> "PaperFormula":
        products = (nn.Linear, nn.Conv1d, nn.Conv2d)
        layers = [
            each for each in self._model.modules() if isinstance(each, products) or type(each).__name__ == "Conv1D"
        ]
        self._hooks = [layer.register_forward_hook(self._note) for layer in layers]
        return self

    def __exit__(self, *exception: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, layer: Any, inputs: Any, output: Tensor) -> None:
        p = output.shape[1 if layer.weight.ndim > 2 else -1]
        trains = layer.weight.requires_grad, layer.bias is not None and layer.bias.requires_grad
        self._layers.append(
            Layer(len(output), output.numel() // (len(output) * p), p, layer.weight.numel() // p, *trains)
        )

    def flops(self, method: str) -> int:
        return sum(layer.flops(method) for layer in self._layers)
