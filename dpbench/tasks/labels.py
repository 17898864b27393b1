"""Determines the label set of a user's data. The set is published with the model, so no private cell may enter it."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import Any

from dpbench.errors import UsageError
from dpbench.tasks.cells import format_cell, parse_text

MIN_LABEL_ROWS, MAX_LABELS = 10, 2**15
# In any case. "None" is matched exactly, since "none" is a common class name.
MISSING_VALUES = {"na", "n/a", "<na>", "#na", "nan", "-nan", "null", "\\n"}
DECLARE_ADVICE = "declare all labels with task.labels=[...]"


def normalize_label(text: str, fold_case: bool = True) -> str:
    """Programs that save tables write 1 as 1.0, or as 1,00."""
    label = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", _trim_label(text))
    return label.lower() if fold_case else label


def sort_labels(labels: list[str]) -> list[str]:
    """Returns the class order of inferred labels: by value if all are integers, and otherwise alphabetically."""
    is_numeric = all(label.removeprefix("-").isdecimal() for label in labels)
    return sorted(labels, key=lambda label: (int(label) if is_numeric else 0, label))


def _trim_label(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


class DeclaredLabels:
    """The set that `task.labels` gives. It does not depend on the data."""

    def __init__(self, declared: list[str]) -> None:
        self._labels = list(map(_trim_label, declared))
        if not 2 <= len(set(self._labels)) == len(declared) <= MAX_LABELS or "" in self._labels:
            raise UsageError(f"task.labels needs 2 to {MAX_LABELS:,} distinct, non-empty labels, as in [neg,pos]")
        self._exact = set(self._labels)
        self._by_normal_form: dict[str, list[str]] = defaultdict(list)
        for label in self._labels:
            self._by_normal_form[normalize_label(label)].append(label)

    def parse_label(self, value: Any, location: str, fold_case: bool) -> str:
        """Returns the declared label that `value` equals, or else the only one with the same normal form."""
        text = _trim_label(format_cell(value, "label", location))
        if isinstance(value, str) and text in self._exact:  # a number has no spelling to distinguish 250 from 250.0
            return text
        matches = self._by_normal_form.get(normalize_label(parse_text(value, "label", location)), [])
        if not matches:
            raise UsageError(
                f"{location} has a label that is not in task.labels; correct or remove it, "
                "or declare the label if it is public"
            )
        if len(matches) > 1:
            raise UsageError(f"the label in {location} fits several of task.labels; store it as text, spelled as one")
        return matches[0]

    def finalize(self, source: str) -> list[str]:
        return self._labels


class InferredLabels:
    """The labels that the training data has. After `finalize`, other labels are refused."""

    def __init__(self) -> None:
        self._row_counts: Counter[str] = Counter()
        self._first_locations: dict[str, str] = {}
        self._is_final = False

    def parse_label(self, value: Any, location: str, fold_case: bool) -> str:
        text = parse_text(value, "label", location).strip()
        if text == "None" or text.lower() in MISSING_VALUES:
            raise UsageError(
                f"{location} has a missing value such as NA or null as its label; fill it in or remove it, "
                f"or if it is a class, {DECLARE_ADVICE}"
            )
        label = normalize_label(text, fold_case)
        if label not in self._row_counts:
            if self._is_final:
                raise UsageError(f"{location} has a label that the training data lacks; correct or remove it")
            if len(self._row_counts) == MAX_LABELS:
                raise UsageError(f"there are more than {MAX_LABELS:,} labels by {location}; check task.label")
            self._first_locations[label] = location
        self._row_counts[label] += 1
        return label

    def finalize(self, source: str) -> list[str]:
        """Returns the labels in class order."""
        self._is_final = True
        labels = list(self._row_counts)
        if len(labels) < 2:
            raise UsageError(f"every row of '{source}' has the same label; check task.path and task.label")
        if len(labels) > max(2, self._row_counts.total() / 2):
            raise UsageError(
                f"most rows of '{source}' have a label of their own, and labels are public; check task.label"
            )
        if rare := [label for label in labels if self._row_counts[label] < MIN_LABEL_ROWS]:
            raise UsageError(
                f"{self._first_locations[rare[0]]} has a label that fewer than {MIN_LABEL_ROWS} rows have "
                f"({len(rare)} of the {len(labels)} labels are that rare), and labels are saved with the model; "
                f"correct or remove those rows, or if the labels are public, {DECLARE_ADVICE}"
            )
        return sort_labels(labels)


type LabelSet = DeclaredLabels | InferredLabels
