"""Classifies a sentence or a pair: with a new head, or by the word that a masked language model fills in."""

from itertools import chain, groupby
from operator import itemgetter
from string import Formatter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.examples import Examples, Sequences
from dpbench.tasks.readout import reading_only
from dpbench.tasks.shortcuts import DYNAMIC_PADDING, LABEL_WORDS, LABELLED_POSITIONS, LAST_MLP, is_enabled
from dpbench.tasks.task import Batch, Classification
from dpbench.tasks.tokenization import find_special_affixes, shorten_text, tokenize
from dpbench.tasks.vocabulary import compute_mask_logits, word_logits

MODEL_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
MOST_SENTENCE_TOKENS = 200
FIRST_PLAIN_ID = 5  # the ids below are padding and other markers in many vocabularies


def model_inputs(batch: Batch) -> Batch:
    return {name: batch[name] for name in MODEL_INPUTS if name in batch}


def pad_inputs(model: Any, inputs: Batch, seq_len: int, pad_token_id: int) -> Batch:
    """Pads to `seq_len` for a model that padding affects, so that no example depends on the others' lengths."""
    if is_enabled(model, DYNAMIC_PADDING):
        return inputs
    return {
        name: F.pad(tensor, (0, seq_len - tensor.shape[1]), value=pad_token_id if name == "input_ids" else 0)
        for name, tensor in inputs.items()
    }


def with_positions(model: Any, batch: Batch) -> Batch:
    """Libraries that hook modules need a row of positions for each example, where a model would broadcast one."""
    inputs, ids = model_inputs(batch), batch["input_ids"]
    if model.config.model_type in ("gpt2", "bert"):
        inputs["position_ids"] = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
    return inputs


def random_tokens(lengths: list[int], vocabulary: int, rng: np.random.Generator) -> list[list[int]]:
    return [rng.integers(FIRST_PLAIN_ID, vocabulary - 1, size=length).tolist() for length in lengths]


def truncate_longest(sequences: list[list[int]], total_length: int) -> list[list[int]]:
    """Removes the last token of the longest sequence until `total_length` tokens are left."""
    kept = [sequence[:total_length] for sequence in sequences]
    while sum(map(len, kept)) > total_length:
        max(kept, key=len).pop()
    return kept


class WithHead(Classification):
    def __init__(self, settings: TaskSettings, tokenizer: Any, vocabulary: int, pad: int, seq_len: int) -> None:
        self.settings, self.tokenizer, self.seq_len = settings, tokenizer, seq_len
        self.vocabulary, self.pad = vocabulary, pad
        if tokenizer is not None:  # synthetic examples need none
            special_count = tokenizer.num_special_tokens_to_add(pair=len(settings.columns) == 2)
            if seq_len < special_count + len(settings.columns):
                raise UsageError(f"seq_len={seq_len} leaves no room beside {special_count} special tokens; raise it")

    def describe_format(self) -> str:
        tokenizer, is_pair = self.tokenizer, len(self.settings.columns) == 2
        names = ["{first}", "{second}"] if is_pair else ["{text}"]
        texts = ["\n".join(names)] if tokenizer.sep_token is None else names
        encoded = tokenizer(*["a"] * len(texts), return_special_tokens_mask=True)
        parts: list[str] = []
        remaining = iter(texts)
        for is_special, group in groupby(zip(encoded.input_ids, encoded.special_tokens_mask), key=itemgetter(1)):
            tokens = tokenizer.convert_ids_to_tokens([index for index, _ in group])
            parts += tokens if is_special else [next(remaining, "")]
        layout = "".join([*parts, *remaining])
        return f"{layout!r}, with the loss on a new classification head; at most {self.seq_len} tokens"

    def encode(self, rows: Any) -> Examples:
        tokenizer, keep_end = self.tokenizer, self.tokenizer.truncation_side == "left"
        texts = [
            [shorten_text(tokenizer, text, self.seq_len, keep_end) for text in column] for column in self._texts(rows)
        ]
        if len(texts) == 2 and tokenizer.sep_token is None:  # a decoder would run the two together
            input_ids, segments = self._encode_joined(*texts), None
        else:
            encoded = tokenizer(*texts, truncation=True, max_length=self.seq_len, split_special_tokens=True)
            input_ids, segments = encoded.input_ids, encoded.get("token_type_ids") if len(texts) == 2 else None
        input_ids = [ids or [self.pad] for ids in input_ids]
        return Sequences(input_ids, self.pad, segments, labels=rows[self.settings.label][:])

    def _encode_joined(self, first_texts: list[str], second_texts: list[str]) -> list[list[int]]:
        """Joins each pair by a newline. In a pair that exceeds `seq_len`, the longer text is truncated first."""
        prefix, suffix = find_special_affixes(self.tokenizer)
        free_length = self.seq_len - len(prefix) - len(suffix)
        encoded = tokenize(self.tokenizer, [f"{first}\n{second}" for first, second in zip(first_texts, second_texts)])
        for index, ids in enumerate(encoded):
            if len(ids) > free_length:
                pair = tokenize(self.tokenizer, [first_texts[index], f"\n{second_texts[index]}"])
                encoded[index] = list(chain(*truncate_longest(pair, free_length)))
        return [prefix + ids + suffix for ids in encoded]

    def _texts(self, rows: Any) -> list[list[str]]:
        """Stripped: SST-2's sentences end in a space, which would become a token of its own."""
        return [[text.strip() for text in rows[column][:]] for column in self.settings.columns]

    def invent(self, lengths: list[int], rng: np.random.Generator) -> Examples:
        labels = rng.integers(self.settings.classes, size=len(lengths))
        return Sequences(random_tokens(lengths, self.vocabulary, rng), self.pad, labels=labels)

    def logits(self, model: Any, batch: Batch) -> Tensor:
        with reading_only(model):
            return model(**pad_inputs(model, model_inputs(batch), self.seq_len, self.pad)).logits

    def stock_loss(self, model: Any, batch: Batch) -> Tensor:
        return F.cross_entropy(model(**with_positions(model, batch)).logits, batch["labels"], reduction="none")


class Infilling(WithHead):
    """The template names the sentences {0} and {1}, and the blank {mask}."""

    shortcuts = (LABELLED_POSITIONS, LABEL_WORDS, LAST_MLP)

    def __init__(self, settings: TaskSettings, tokenizer: Any, vocabulary: int, pad: int, seq_len: int) -> None:
        super().__init__(settings, tokenizer, vocabulary, pad, seq_len)
        words = tokenize(tokenizer, [f" {word}" for word in settings.label_words])
        if tokenizer.mask_token_id is None or tokenizer.mask_token_id >= vocabulary:
            raise UsageError("text infilling needs a mask token, which this model lacks; set task.head=true")
        are_single = len(words) == settings.classes and all(len(ids) == 1 for ids in words)
        # The stand-in tokenizer of job=speed maps every word to its unknown token.
        is_stand_in = len(tokenizer) == len(tokenizer.all_special_ids)
        if not are_single or not (is_stand_in or len({*chain(*words)} - {tokenizer.unk_token_id}) == len(words)):
            raise UsageError(
                f"task.label_words must be {settings.classes} different words of one token each, not "
                f"{settings.label_words}; choose others, or set task.head=true"
            )
        self.words = torch.tensor(words)[:, 0]
        try:
            parts = list(Formatter().parse(settings.template))
        except ValueError:  # unmatched braces, which the next check names
            parts = []
        self.fields = [name for _, name, _, _ in parts]
        if sorted(filter(None, self.fields)) != [*map(str, range(len(settings.columns))), "mask"]:
            raise UsageError("task.template needs {mask} and each sentence once, as in '{0} It was{mask}.'")
        # A word's leading space belongs to its token, so a space before a sentence goes with the sentence.
        self.spaces = {name: " " * text.endswith(" ") for text, name, _, _ in parts}
        self.literals = tokenize(tokenizer, [text.rstrip(" ") for text, *_ in parts])
        self.prefix, self.suffix = find_special_affixes(tokenizer)
        self.room = seq_len - 1 - sum(map(len, [self.prefix, *self.literals, self.suffix]))
        self.sentence_limit = self.room if settings.path else min(self.room, MOST_SENTENCE_TOKENS)
        if self.room < len(settings.columns):
            raise UsageError(f"seq_len={seq_len} leaves no room for text beside the template; raise it")

    def describe_format(self) -> str:
        prefix, suffix = ("".join(self.tokenizer.convert_ids_to_tokens(ids)) for ids in (self.prefix, self.suffix))
        layout = prefix + self.settings.template.replace("{mask}", self.tokenizer.mask_token) + suffix
        words = list(self.settings.label_words)
        return f"{layout!r}, with the loss on the words {words} at the mask; at most {self.seq_len} tokens"

    def encode(self, rows: Any) -> Examples:
        texts = self._texts(rows)
        if len(texts) == 2 and not self.settings.path:  # a GLUE pair reads as one sentence: "First? Yes, second."
            texts = [[text[:-1] for text in texts[0]], [text[:1].lower() + text[1:] for text in texts[1]]]
        columns = []
        for index, column in enumerate(texts):
            spaced = (self.spaces[str(index)] + text for text in column)
            shortened = [shorten_text(self.tokenizer, text, self.sentence_limit) for text in spaced]
            columns.append(tokenize(self.tokenizer, shortened))
        input_ids, positions = zip(*map(self._fill, zip(*columns)))
        return Sequences(input_ids, self.pad, position=positions, labels=rows[self.settings.label][:])

    def _fill(self, sentences: tuple[list[int], ...]) -> tuple[list[int], int]:
        kept = truncate_longest([sentence[: self.sentence_limit] for sentence in sentences], self.room)
        ids, position = list(self.prefix), 0
        for literal, name in zip(self.literals, self.fields):
            ids += literal
            if name == "mask":
                position = len(ids)
                ids.append(self.tokenizer.mask_token_id)
            elif name:
                ids += kept[int(name)]
        return ids + self.suffix, position

    def invent(self, lengths: list[int], rng: np.random.Generator) -> Examples:
        labels = rng.integers(self.settings.classes, size=len(lengths))
        tokens = random_tokens(lengths, self.vocabulary, rng)
        return Sequences(tokens, self.pad, position=rng.integers(lengths), labels=labels)

    def logits(self, model: Any, batch: Batch) -> Tensor:
        self.words = self.words.to(batch["position"].device)
        inputs = pad_inputs(model, model_inputs(batch), self.seq_len, self.pad)
        with reading_only(model, batch["position"]):
            return word_logits(model, inputs, batch["position"], self.words)

    def stock_loss(self, model: Any, batch: Batch) -> Tensor:
        logits = compute_mask_logits(model, with_positions(model, batch), batch["position"])
        return F.cross_entropy(logits[:, self.words], batch["labels"], reduction="none")
