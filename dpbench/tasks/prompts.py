"""Turns a prompt and its answer into the token ids of a causal language model."""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from dpbench.errors import UsageError, first_line
from dpbench.tasks.tokenization import find_special_affixes, shorten_text, tokenize

PROMPT, ANSWER = "{prompt}", "{answer}"
ANCHOR = "\n"


@dataclass(frozen=True)
class Template:
    """The text around a prompt and an answer, in which special tokens are spelled out."""

    before_prompt: str
    after_prompt: str
    end_token: str
    answer_prefix: str = ""
    answer_suffix: str = ""
    strips_prompt: bool = False


def choose_template(tokenizer: Any, has_prompt: bool, force_gpt2_format: bool) -> Template:
    """The chat template if there is one, else the tokenizer's BOS token if it adds one, else GPT-2's format."""
    if has_prompt and not force_gpt2_format and tokenizer.chat_template:
        return _read_chat_template(tokenizer)
    end_token = _get_eos_token(tokenizer)
    start = "" if force_gpt2_format else "".join(tokenizer.convert_ids_to_tokens(find_special_affixes(tokenizer)[0]))
    if start:
        return Template(start, "\n" if has_prompt else "", end_token)
    return Template("", end_token, end_token)


def _get_eos_token(tokenizer: Any) -> str:
    if not (token := tokenizer.eos_token or tokenizer.sep_token):
        raise UsageError("the tokenizer has no eos_token to end an answer with; set it in tokenizer_config.json")
    return token


def _list_special_tokens(tokenizer: Any) -> dict[int, str]:
    named = set(tokenizer.all_special_ids)
    added = tokenizer.added_tokens_decoder.items()
    return {index: token.content for index, token in added if token.special or index in named}


def _read_chat_template(tokenizer: Any) -> Template:
    """Renders one exchange of placeholders, so that no row can make the template fail or lose whitespace."""

    def render(prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": ANSWER}]
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"the tokenizer's chat template fails on one exchange ({first_line(error)})") from error

    parts = re.split(f"({re.escape(PROMPT)}|{re.escape(ANSWER)})", text := render(PROMPT))
    if parts[1::2] != [PROMPT, ANSWER]:
        raise UsageError("the tokenizer's chat template must contain the prompt once and then the answer once")
    before_prompt, between, after_answer = parts[::2]
    # The answer ends at the first special token after it. What follows belongs to the next turn.
    ends = [token for token in _list_special_tokens(tokenizer).values() if token in after_answer]
    end_token = min(ends, key=after_answer.index) if ends else _get_eos_token(tokenizer)
    after_prompt = between.rstrip(" ")  # a space before a word is part of that word's token
    return Template(
        before_prompt,
        after_prompt,
        end_token,
        answer_prefix=between[len(after_prompt) :],
        answer_suffix=after_answer.partition(end_token)[0],
        strips_prompt=render(f" {PROMPT} ") == text,
    )


class PromptEncoder:
    """Encodes examples of at most `seq_len` tokens. The template's own tokens are never truncated."""

    def __init__(self, tokenizer: Any, template: Template, seq_len: int, vocabulary_size: int) -> None:
        self.tokenizer, self.template = tokenizer, template
        self.end_token_id = tokenizer.convert_tokens_to_ids(template.end_token)
        self._special_ids = set(_list_special_tokens(tokenizer)) - {tokenizer.unk_token_id}
        self._prefix, self._suffix = self._tokenize_rendered([template.before_prompt, template.after_prompt])
        self._special_count = self._count_special_tokens(self._prefix + self._suffix)
        self._anchor, anchored, plain = tokenize(tokenizer, [ANCHOR, f"{ANCHOR}a", "a"])
        self._adds_prefix_space = anchored != self._anchor + plain
        self.template_length = len(self._prefix) + len(self._suffix)
        self.free_length = seq_len - self.template_length
        if max(*self._prefix, *self._suffix, self.end_token_id) >= vocabulary_size:
            raise UsageError(
                f"the model has embeddings for {vocabulary_size:,} tokens, which excludes special tokens of its "
                "tokenizer; save the model with the tokenizer that it was trained with"
            )

    def encode_answers(self, answers: list[str]) -> list[list[int]]:
        """Each ends with the end token. One that exceeds `free_length` may lack tokens beyond that length."""
        template = self.template
        texts = [shorten_text(self.tokenizer, template.answer_prefix + text, self.free_length) for text in answers]
        encoded = self._tokenize_continuations([text + template.answer_suffix for text in texts])
        return [[*ids, self.end_token_id] for ids in encoded]

    def encode_prompts(self, prompts: list[str], token_limits: list[int]) -> list[list[int]]:
        """Each is its template around its last `token_limits[i]` tokens."""
        template = self.template
        texts = [text.strip() if template.strips_prompt else text for text in prompts]
        texts = [shorten_text(self.tokenizer, text, self.free_length, keep_end=True) for text in texts]
        # As one string, a prompt gets the tokens that it will get at inference.
        encoded = self._tokenize_rendered([template.before_prompt + text + template.after_prompt for text in texts])
        for index, (ids, limit) in enumerate(zip(encoded, token_limits)):
            if len(ids) > self.template_length + limit or self._count_special_tokens(ids) != self._special_count:
                (plain,) = tokenize(self.tokenizer, [texts[index]])
                encoded[index] = self._prefix + plain[max(0, len(plain) - limit) :] + self._suffix
        return encoded

    def _tokenize_rendered(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, split_special_tokens=False).input_ids

    def _count_special_tokens(self, ids: list[int]) -> int:
        return sum(index in self._special_ids for index in ids)

    def _tokenize_continuations(self, texts: list[str]) -> list[list[int]]:
        """SentencePiece adds a space to the start of a text or absorbs one, so its input starts with an anchor."""
        if not self._adds_prefix_space:
            return tokenize(self.tokenizer, texts)
        size, anchored = len(self._anchor), tokenize(self.tokenizer, [ANCHOR + text for text in texts])
        return [
            ids[size:] if ids[:size] == self._anchor else tokenize(self.tokenizer, [text])[0]
            for ids, text in zip(anchored, texts)
        ]
