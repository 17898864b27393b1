"""Recognizes training and evaluation splits by the names of directories and shards."""

import re
from collections.abc import Collection

from dpbench.errors import UsageError

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "validation"),
}


def find_split(name: str) -> str | None:
    """Returns 'train', 'test' or 'validation' for names such as 'Training', 'seg_test' or 'val-00001.parquet'."""
    words = re.findall("[a-z]+", name.lower())
    splits = {SPLIT_ALIASES.get(re.sub("(set|data|images)$", "", word)) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def choose_split(requested: str, available: Collection[str], source: str) -> str:
    """Returns the split to read. The default evaluation split, 'test', falls back to 'validation'."""
    split = find_split(requested)
    if split == "test" and split not in available:
        split = "validation"
    if split is None or split not in available:
        raise UsageError(
            f"'{source}' has no split '{requested}', only {', '.join(sorted(available))}; "
            "check task.eval_split, or give the path of one split"
        )
    return split
