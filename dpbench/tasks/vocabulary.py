"""A language model's head, applied only where there is a label."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dpbench.kernels import fused
from dpbench.tasks.shortcuts import IN_PLACE_LOSS, LABEL_WORDS, LABELLED_POSITIONS, PADDED_HEAD, is_enabled

IGNORED = -100
ALIGNMENT = 64  # a GPU's fast products need rows that start on such a boundary, and 50,257 words give none


def _gather_positions(sequences: Tensor, positions: Tensor) -> Tensor:
    return sequences.gather(1, positions[..., None].expand(-1, -1, sequences.shape[-1]))


def compute_token_losses(model: Any, inputs: dict[str, Tensor], positions: Tensor, labels: Tensor) -> Tensor:
    """[B]: a causal model's mean cross-entropy for `labels` [B, L] at `positions` [B, L]."""
    with ExitStack() as hooks:
        if selects_positions := is_enabled(model, LABELLED_POSITIONS):
            head = model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: _gather_positions(args[0], positions)))
        word_count = hooks.enter_context(aligned_head(model)) if is_enabled(model, PADDED_HEAD) else None
        logits = model(**inputs).logits
    if not selects_positions:
        logits = _gather_positions(logits, positions)
    if is_enabled(model, IN_PLACE_LOSS):
        return mean_token_loss(logits, labels, word_count)
    losses = F.cross_entropy(logits[..., :word_count].flatten(0, 1), labels.flatten(), reduction="none")
    return losses.view_as(labels).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)


def compute_mask_logits(model: Any, inputs: dict[str, Tensor], position: Tensor) -> Tensor:
    """[B, V]: a masked language model's logits at each example's `position` [B]."""
    if not is_enabled(model, LABELLED_POSITIONS):
        return _gather_positions(model(**inputs).logits, position[:, None])[:, 0]
    with only_at(model, position[:, None]):
        return model(**inputs).logits[:, 0]


@contextmanager
def only_at(model: Any, positions: Tensor) -> Iterator[None]:
    """Makes `model` give its head the hidden states at `positions` [B, L] alone."""

    def select(module: Any, inputs: Any, output: Any) -> None:
        output.last_hidden_state = _gather_positions(output.last_hidden_state, positions)

    with model.base_model.register_forward_hook(select):
        yield


@contextmanager
def aligned_head(model: Any) -> Iterator[int | None]:
    """On a GPU, widens the logits by some that stand for no word. Gives the number of words if it does."""
    head, features = model.get_output_embeddings(), []
    plain = (
        type(head) is nn.Linear and head.bias is None and not head._forward_hooks and type(head.weight) is nn.Parameter
    )
    if not (plain and head.weight.is_cuda and head.weight.dtype == torch.float32 and head.out_features % ALIGNMENT):
        yield None
        return

    def divert(module: Any, args: tuple[Tensor]) -> Tensor:
        features.append(args[0])
        return args[0][:, :0].detach()

    def widened(module: Any, args: Any, output: Tensor) -> Tensor:
        return F.linear(features.pop(), F.pad(head.weight, (0, 0, 0, -head.out_features % ALIGNMENT)))

    with head.register_forward_pre_hook(divert), head.register_forward_hook(widened):
        yield head.out_features


def word_logits(model: Any, inputs: dict[str, Tensor], position: Tensor, words: Tensor) -> Tensor:
    """[B, words]: the logits of `words` at each example's `position` [B], without those of any other word."""
    if not (is_enabled(model, LABEL_WORDS) and is_enabled(model, LABELLED_POSITIONS)):
        return compute_mask_logits(model, inputs, position).index_select(1, words)
    head, features, head_outputs = model.get_output_embeddings(), [], []

    def divert(module: Any, args: tuple[Tensor]) -> Tensor:
        features.append(args[0][:, 0])
        return args[0][:, :0].detach()

    def record_output(module: Any, args: Any, output: Tensor) -> None:
        head_outputs.append(output)

    with only_at(model, position[:, None]), head.register_forward_pre_hook(divert):  # noqa: SIM117
        with head.register_forward_hook(record_output):
            logits = model(**inputs).logits
    # Comparing values would miss a transformation that matters only once the logits have grown, such as a soft cap.
    if not head_outputs or logits is not head_outputs[0]:
        raise ValueError("the model's logits are not the output of get_output_embeddings()")
    bias = None if head.bias is None else F.embedding(words, head.bias[:, None])[:, 0]
    # In float32: bfloat16 resolves logits of this size only to about 0.1, and the loss lies in their difference.
    with torch.autocast(words.device.type, enabled=False):
        return F.linear(features[0].to(head.weight.dtype), F.embedding(words, head.weight), bias)


class TokenLosses(torch.autograd.Function):
    """Cross-entropy [B, L] from logits [B, L, V], whose memory it takes over for their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, words: int) -> Tensor:
        errors, targets = logits.detach(), labels.clamp(min=0)[..., None]
        if logits.is_cuda and logits.dtype != torch.float64:
            losses = fused().cross_entropy_(errors := errors.contiguous(), targets, words)
        else:
            losses = _cross_entropy_(errors, targets)
        ctx.save_for_backward(errors, labels)
        return losses[..., 0].masked_fill(labels == IGNORED, 0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        errors, labels = ctx.saved_tensors
        weights = grads[0].masked_fill(labels == IGNORED, 0)[..., None].to(errors.dtype)
        needed_again = torch._C._autograd._get_current_graph_task_keep_graph()
        return errors * weights if needed_again else errors.mul_(weights), None, None


def _cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    precise, losses = torch.promote_types(logits.dtype, torch.float32), []
    width = max(1, 2**20 // logits[:, 0].numel())
    for block, target in zip(logits.split(width, dim=1), targets.split(width, dim=1)):
        probabilities = block.softmax(-1, dtype=precise)
        # The likeliest token gives the normaliser without underflow.
        normaliser = block.amax(-1, keepdim=True) - probabilities.amax(-1, keepdim=True).log()
        losses.append(normaliser - block.gather(-1, target))
        block.copy_(probabilities.scatter_add_(-1, target, torch.full_like(target, -1, dtype=precise)))
    return torch.cat(losses, dim=1)


def mean_token_loss(logits: Tensor, labels: Tensor, words: int | None = None) -> Tensor:
    """[B]: each example's mean over its own labels, or zero if it has none. Overwrites `logits`."""
    losses = TokenLosses.apply(logits, labels, words or logits.shape[-1])
    return losses.sum(1) / (labels != IGNORED).sum(1).clamp(min=1)
