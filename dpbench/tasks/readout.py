"""An encoder's last MLP, applied only at the one position that its head reads."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from dpbench.tasks.shortcuts import LAST_MLP, is_enabled

# In these, nothing mixes positions after the last MLP, and a classifier reads the first position.
ENCODERS = ("bert", "roberta", "xlm-roberta", "vit")


def reading_only(model: Any, position: Tensor | None = None) -> AbstractContextManager[Any]:
    """For each example's `position` [B], by default the first. The residual sum broadcasts the result to the others.

    A checkpointed layer would be recomputed without it, which torch refuses; the jobs do not checkpoint.
    """
    config: Any = getattr(model, "config", None)
    if not config or config.model_type not in ENCODERS or not is_enabled(model, LAST_MLP):
        return nullcontext()
    if config.chunk_size_feed_forward:  # the MLP then sees the positions in pieces
        return nullcontext()

    def select(module: Any, args: tuple[Tensor]) -> Tensor:
        (hidden,) = args
        if position is None:
            return hidden[:, :1].contiguous()
        return hidden.gather(1, position[:, None, None].expand(-1, 1, hidden.shape[-1]))

    *_, last = (layer for name, layer in model.base_model.named_modules() if name.endswith((".intermediate", ".mlp")))
    return last.register_forward_pre_hook(select)
