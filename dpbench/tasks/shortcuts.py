"""Names the optimizations of a task's loss, and stores on each model those that are disabled for it."""

from collections.abc import Iterable
from typing import Any

LABELLED_POSITIONS = "labelled_positions"  # the vocabulary head runs only where there is a label
PADDED_HEAD = "padded_head"  # on a GPU, the vocabulary head is padded to an aligned width
LABEL_WORDS = "label_words"  # only the label words' rows of the vocabulary head are computed
LAST_MLP = "last_mlp"  # an encoder's last MLP runs only at the position that the head reads
NO_ATTENTION_MASK = "no_attention_mask"  # a causal model gets no mask for the padding on the right
IN_PLACE_LOSS = "in_place_loss"  # the logits' memory is reused for their gradient
DYNAMIC_PADDING = "dynamic_padding"  # a micro-batch is padded to its longest example, not to seq_len
GENERATION_CACHE = "generation_cache"  # evaluation's beam search caches keys and values


def is_enabled(model: Any, shortcut: str) -> bool:
    return shortcut not in get_disabled(model)


def get_disabled(model: Any) -> frozenset[str]:
    return getattr(model, "disabled_shortcuts", frozenset())


def set_disabled(model: Any, shortcuts: Iterable[str]) -> None:
    model.disabled_shortcuts = frozenset(shortcuts)
