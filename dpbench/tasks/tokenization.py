"""Tokenizes users' text at a cost that depends on the number of tokens kept, not on the length of the text."""

from typing import Any

from tokenizers import AddedToken

from dpbench.errors import UsageError

CHARACTERS_PER_TOKEN = 8  # for the first window; ordinary text has about four
MIN_WINDOW_CHARACTERS = 1024


def tokenize(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Text that spells a special token, such as "<mask>", stays text."""
    return tokenizer(texts, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False).input_ids


def shorten_text(tokenizer: Any, text: str, token_count: int, keep_end: bool = False) -> str:
    """Returns a prefix of `text` that has the same first `token_count` tokens; with `keep_end`, a suffix.

    A cut changes only the tokens near it, so the window doubles until doubling leaves those tokens unchanged.
    """
    window = max(MIN_WINDOW_CHARACTERS, CHARACTERS_PER_TOKEN * token_count)
    while 2 * window < len(text):
        parts = [text[-size:] if keep_end else text[:size] for size in (window, 2 * window)]
        shorter, longer = (ids[::-1] if keep_end else ids for ids in tokenize(tokenizer, parts))
        if len(shorter) > token_count and shorter[:token_count] == longer[:token_count]:
            return parts[0]
        window *= 2
    return text


def find_special_affixes(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the special token ids that the tokenizer puts before and after a single text."""
    (plain,), whole = tokenize(tokenizer, ["a"]), tokenizer("a").input_ids
    start = next(index for index in range(len(whole) + 1) if whole[index : index + len(plain)] == plain)
    return whole[:start], whole[start + len(plain) :]


def restrict_to_embedding(tokenizer: Any, vocabulary_size: int) -> None:
    """Makes `tokenize` produce only ids below `vocabulary_size`, or raises `UsageError`.

    Gemma 3 1B has no embedding for its tokenizer's image token. As a special token, it is tokenized as plain text.
    """
    if len(tokenizer) <= vocabulary_size:
        return
    surplus = [token for token, index in tokenizer.get_vocab().items() if index >= vocabulary_size]
    if set(surplus) <= set(tokenizer.get_added_vocab()):
        tokenizer.add_tokens([AddedToken(token, normalized=False, special=True) for token in surplus], True)
        prefix, suffix = find_special_affixes(tokenizer)
        if all(index < vocabulary_size for ids in (prefix, suffix, *tokenize(tokenizer, surplus)) for index in ids):
            return
    raise UsageError(
        f"the tokenizer has {len(tokenizer):,} tokens and the model has embeddings for {vocabulary_size:,}; "
        "save the model with the tokenizer that it was trained with"
    )
