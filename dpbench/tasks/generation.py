"""Predicts the tokens that follow a prompt. On E2E, the prompt is a restaurant's table and the rest describes it."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.examples import Examples, MicroBatcher, Sequences, Stretch
from dpbench.tasks.prompts import ANSWER, PROMPT, PromptEncoder, choose_template
from dpbench.tasks.scores import bleu, cider, rouge_l
from dpbench.tasks.sentences import pad_inputs, random_tokens, with_positions
from dpbench.tasks.shortcuts import (
    GENERATION_CACHE,
    IN_PLACE_LOSS,
    LABELLED_POSITIONS,
    NO_ATTENTION_MASK,
    PADDED_HEAD,
    is_enabled,
)
from dpbench.tasks.task import Batch, Task
from dpbench.tasks.tokenization import tokenize
from dpbench.tasks.vocabulary import IGNORED, compute_token_losses

FIELD_NAMES = {"eatType": "Type", "priceRange": "price", "familyFriendly": "family friendly"}
BEAMS, LEAST_NEW_TOKENS, MOST_NEW_TOKENS, TABLES_AT_ONCE = 5, 5, 100, 32
TABLE_SHARE = 0.75  # of an E2E example's length; a table is truncated only beyond it


def linearise(table: str) -> str:
    """'name[Aromi], eatType[pub]' to 'name : Aromi | Type : pub'."""
    fields = re.findall(r"\s*([^,\[\]]+)\[([^\]]*)\]", table)
    return " | ".join(f"{FIELD_NAMES.get(name, name)} : {value}" for name, value in fields) or table


class Continuations(Sequences):
    """Each batch also has the `positions` [B, L] whose next token counts, and those tokens as `labels` [B, L]."""

    def __init__(self, input_ids: Sequence[Sequence[int]], prompt_lengths: Sequence[int], pad_token_id: int) -> None:
        super().__init__(input_ids, pad_token_id, prompt_length=prompt_lengths)

    def collate(self, indices: np.ndarray, stretch: Stretch = int) -> Batch:
        batch = super().collate(indices, stretch)
        lengths, first = torch.from_numpy(self.token_counts[indices])[:, None], batch["prompt_length"][:, None]
        wanted = first + torch.arange(min(stretch(max(1, int((lengths - first).max()))), batch["input_ids"].shape[1]))
        places = torch.minimum(wanted, lengths - 1)
        labels = batch["input_ids"].gather(1, places).masked_fill(wanted >= lengths, IGNORED)
        # No mask: a causal model cannot see the padding on its right.
        return {"input_ids": batch["input_ids"], "positions": (places - 1).clamp(min=0), "labels": labels}


class Generation(Task):
    shortcuts = (NO_ATTENTION_MASK, LABELLED_POSITIONS, PADDED_HEAD, IN_PLACE_LOSS)

    def __init__(
        self,
        settings: TaskSettings,
        tokenizer: Any,
        vocabulary: int,
        pad: int,
        seq_len: int,
        position_limit: int = 2**30,
        force_gpt2_format: bool = False,
    ) -> None:
        self.settings, self.tokenizer, self.seq_len = settings, tokenizer, seq_len
        self.vocabulary, self.pad, self.position_limit = vocabulary, pad, position_limit
        self.has_prompt = len(settings.columns) == 2
        if tokenizer is not None:  # synthetic examples need none
            template = choose_template(tokenizer, self.has_prompt, force_gpt2_format or not settings.path)
            self.encoder = PromptEncoder(tokenizer, template, seq_len, vocabulary)
            if self.encoder.free_length <= self.has_prompt:
                length = self.encoder.template_length
                raise UsageError(f"seq_len={seq_len} leaves no room beside the template's {length} tokens; raise it")

    def describe_format(self) -> str:
        template = self.encoder.template
        prompt, answer = (PROMPT, ANSWER) if self.has_prompt else ("", "{text}")
        if not self.settings.path:
            prompt, answer = prompt and f" {prompt} ", f" {answer} "
        target = template.answer_prefix + answer + template.answer_suffix + template.end_token
        whole = template.before_prompt + prompt + template.after_prompt + target
        truncation = "a long prompt is truncated on the left" if self.has_prompt else "truncated on the right"
        return f"{whole!r}, with the loss on {target!r}; at most {self.seq_len} tokens, {truncation}"

    def _encode_prompts(self, prompts: list[str], token_limits: list[int]) -> list[list[int]]:
        if self.has_prompt and not self.settings.path:
            prompts = [f" {linearise(table)} " for table in prompts]
        return self.encoder.encode_prompts(prompts, token_limits)

    def _limit_prompt(self, answer_length: int) -> int:
        """The most prompt tokens beside an answer. If the answer cannot fit whole, the two share the length."""
        free_length = self.encoder.free_length
        limit = free_length - answer_length if answer_length < free_length else free_length // 2
        return limit if self.settings.path else max(limit, int(TABLE_SHARE * free_length))

    def encode(self, rows: Any) -> Examples:
        *tables, texts = (rows[column][:] for column in self.settings.columns)
        answers = self.encoder.encode_answers(texts if self.settings.path else [f" {text} " for text in texts])
        limits = [self._limit_prompt(len(answer)) for answer in answers]
        prompts = self._encode_prompts(tables[0] if tables else [""] * len(texts), limits)
        # Cut short, not dropped: the number of examples is public, so it may not depend on their lengths.
        ids = [[*prompt, *answer][: self.seq_len] for prompt, answer in zip(prompts, answers)]
        return Continuations(ids, [len(prompt) for prompt in prompts], self.pad)

    def invent(self, lengths: list[int], rng: np.random.Generator) -> Examples:
        return Continuations(random_tokens(lengths, self.vocabulary, rng), [1] * len(lengths), self.pad)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        inputs = pad_inputs(model, {"input_ids": batch["input_ids"]}, self.seq_len, self.pad)
        ids, positions = inputs["input_ids"], batch["positions"]
        if not is_enabled(model, NO_ATTENTION_MASK):
            last_index = positions[:, -1:] + 1
            inputs["attention_mask"] = (torch.arange(ids.shape[1], device=ids.device) <= last_index).long()
        return compute_token_losses(model, inputs, positions, batch["labels"])

    def stock_loss(self, model: Any, batch: Batch) -> Tensor:
        ids, counted = batch["input_ids"], batch["labels"] != IGNORED
        spare = ids.shape[1] - 1  # the last position predicts nothing
        labels = torch.full_like(ids, IGNORED).scatter(1, batch["positions"].where(counted, spare), batch["labels"])
        logits = model(**with_positions(model, batch)).logits
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(ids)
        return losses.sum(1) / counted.sum(1).clamp(min=1)

    def evaluate(self, model: Any, examples: Examples, batcher: MicroBatcher) -> dict[str, float]:
        batches = batcher(examples, np.arange(len(examples.lengths)))
        pairs = [(self.loss(model, batch), (batch["labels"] != IGNORED).sum(1)) for batch in batches]
        losses, counts = map(torch.cat, zip(*pairs))
        loss = float((losses.double() * counts).sum() / counts.sum())
        return {"eval_loss": loss, "perplexity": math.exp(min(loss, 700))}

    def score_outputs(self, model: Any, rows: Any, batcher: MicroBatcher) -> dict[str, float]:
        if not self.has_prompt:  # plain text has no prompts to answer
            return {}
        references: dict[str, list[str]] = {}
        for table, text in zip(*(rows[column][:] for column in self.settings.columns)):
            references.setdefault(table, []).append(text)
        outputs, expected = self.describe(model, list(references)), list(references.values())
        return {score.__name__: score(outputs, expected) for score in (bleu, rouge_l, cider)}

    def describe(self, model: Any, tables: list[str]) -> list[str]:
        """By beam search, on prompts of one length at a time, so that none is padded."""
        free_positions = self.position_limit - self.encoder.template_length
        limit = min(self.encoder.free_length - 1, free_positions - min(MOST_NEW_TOKENS, free_positions // 2))
        prompts, outputs = self._encode_prompts(tables, [limit] * len(tables)), [""] * len(tables)
        for length in sorted(set(map(len, prompts))):
            alike = [index for index, prompt in enumerate(prompts) if len(prompt) == length]
            most = min(MOST_NEW_TOKENS, self.position_limit - length)
            for group in np.array_split(alike, math.ceil(len(alike) / TABLES_AT_ONCE)):
                input_ids = torch.tensor([prompts[index] for index in group], device=model.device)
                generated = self.generate_tokens(model, input_ids, most)
                for index, text in zip(group, self.tokenizer.batch_decode(generated, skip_special_tokens=True)):
                    outputs[index] = text.strip()
        return outputs

    def generate_tokens(self, model: Any, input_ids: Tensor, max_new_tokens: int) -> Tensor:
        """Returns the new tokens of a beam search. E2E's descriptions have a minimum length and one line."""
        newlines = [ids[0] for ids in tokenize(self.tokenizer, ["\n", "\n\n"]) if len(ids) == 1]
        generated = model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            num_beams=BEAMS,
            do_sample=False,
            use_cache=is_enabled(model, GENERATION_CACHE),
            min_new_tokens=0 if self.settings.path else min(LEAST_NEW_TOKENS, max_new_tokens),
            max_new_tokens=max_new_tokens,
            suppress_tokens=None if self.settings.path else newlines or None,
            eos_token_id=self.encoder.end_token_id,
            pad_token_id=self.encoder.end_token_id,
        )
        return generated[:, input_ids.shape[1] :]
