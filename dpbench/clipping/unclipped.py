"""The non-private counterpart of `Clipper`."""

import torch
from torch import Tensor, nn

from dpbench.clipping.batches import Batch, LossFn, count_examples, require_one_each
from dpbench.clipping.forward import device_of
from dpbench.generators import resolve_key, secret_randomness
from dpbench.privacy.keys import Key


class Unclipped:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._tables = [each for each in model.modules() if isinstance(each, nn.Embedding) and not each.sparse]

    def accumulate(self, loss_fn: LossFn, batch: Batch, *, scale: float = 1.0, key: Key | None = None) -> Tensor:
        """Adds scale · Σᵢ gᵢ to each `.grad`, and returns the losses."""
        with secret_randomness(resolve_key(key), device_of(self.model)):
            return self.add(loss_fn, batch, scale)

    def add(self, loss_fn: LossFn, batch: Batch, scale: float, counted: Tensor | None = None) -> Tensor:
        device = device_of(self.model)
        # The clipper adds only the rows that were looked up, so a fair baseline must too.
        sparse = [each for each in self._tables if each.weight.grad is not None and device.type == "cpu"]
        try:
            for table in sparse:
                table.sparse = True
            losses = require_one_each(loss_fn(self.model, batch), count_examples(batch))
        finally:
            for table in sparse:
                table.sparse = False
        with torch.autocast(device.type, enabled=False):
            losses.backward(torch.full_like(losses, scale) if counted is None else scale * counted.to(losses))
        return losses.detach()
