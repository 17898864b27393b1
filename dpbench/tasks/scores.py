"""Scores of generated texts against all their references, with the E2E challenge's settings."""

import math
import re
from collections import Counter
from itertools import zip_longest
from statistics import fmean

from sacrebleu import BLEU

RECALL_WEIGHT = 1.2
# The challenge scores ROUGE-L and CIDEr on Penn Treebank tokens, without punctuation.
CLITIC = re.compile(r"(?<=\w)(?:n't|'(?:s|re|ve|ll|d|m))\b|(?<=\bcan)not\b")
WORD = re.compile(r"n't\b|'(?:s|re|ve|ll|d|m)\b|\w+(?:(?:[-/'.]|(?<=\d)[,:](?=\d))\w+)*|[£$€%&/()]")
LONGEST_GRAM, LENGTH_DEVIATION = 4, 6.0


def bleu(outputs: list[str], references: list[list[str]]) -> float:
    streams = [list(stream) for stream in zip_longest(*references)]
    return BLEU(lowercase=True, force=True).corpus_score(outputs, streams).score / 100


def rouge_l(outputs: list[str], references: list[list[str]]) -> float:
    """The mean F-score of the best precision and the best recall of the longest common subsequence (Lin, 2004)."""
    return fmean(_rouge_l(_words(output), list(map(_words, texts))) for output, texts in zip(outputs, references))


def cider(outputs: list[str], references: list[list[str]]) -> float:
    """CIDEr-D (Vedantam et al., 2015), from 0 to 10: the clipped cosine of n-grams, weighted by their rarity."""
    sizes = range(1, LONGEST_GRAM + 1)
    tables = Counter(
        gram for texts in references for gram in {g for text in texts for size in sizes for g in _grams(text, size)}
    )

    def weights(text: str, size: int) -> dict[tuple[str, ...], float]:
        return {g: count * math.log(len(references) / max(1, tables[g])) for g, count in _grams(text, size).items()}

    def likeness(output: str, text: str, size: int) -> float:
        own, other = weights(output, size), weights(text, size)
        shared = sum(min(own[gram], other[gram]) * other[gram] for gram in own if gram in other)
        penalty = math.exp(-((len(_words(output)) - len(_words(text))) ** 2) / (2 * LENGTH_DEVIATION**2))
        return shared and shared / (math.hypot(*own.values()) * math.hypot(*other.values())) * penalty

    return 10 * fmean(
        fmean(likeness(output, text, size) for text in texts for size in sizes)
        for output, texts in zip(outputs, references)
    )


def _grams(text: str, size: int) -> Counter[tuple[str, ...]]:
    words = _words(text)
    return Counter(zip(*(words[start:] for start in range(size))))


def _words(text: str) -> list[str]:
    return WORD.findall(CLITIC.sub(r" \g<0>", text.lower().replace("’", "'")))


def _rouge_l(output: list[str], references: list[list[str]]) -> float:
    common = [longest_common(output, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(output)
    recall = max(length / len(reference) for length, reference in zip(common, references) if length)
    return (1 + RECALL_WEIGHT**2) * precision * recall / (recall + RECALL_WEIGHT**2 * precision)


def longest_common(first: list[str], second: list[str]) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above = row.copy()
        for place, other in enumerate(second):
            row[place + 1] = above[place] + 1 if word == other else max(above[place + 1], row[place])
    return row[-1]
