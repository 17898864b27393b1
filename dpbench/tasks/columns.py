"""Finds which of a table's columns a task reads."""

import re
from collections.abc import Iterable, Sequence

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings

TEXTS = ("text", "sentence", "review", "content", "comment", "message", "body", "document", "tweet")
PAIRS = [
    ("premise", "hypothesis"),
    ("question", "sentence"),
    *((f"{n}1", f"{n}2") for n in ("sentence", "question", "text")),
]
PROMPTS = ("prompt", "input", "source", "question", "instruction")
ANSWERS = ("completion", "output", "target", "answer", "response")
IMAGES = ("image", "img")
LABELS = ("label", "labels", "class", "category", "target", "sentiment")
# Never selected by default, but the default selection is ambiguous if it would omit one of these.
CONTEXTS = ("system", "context", "passage", "paragraph", "article", "history", "query", "choices", "options")
OTHER_ANSWERS = ("summary", "highlights", "translation", "reply")
# In a classification table, "source" and "target" usually hold metadata and the label.
CLASSIFIER_INPUTS = {*TEXTS, *CONTEXTS, *PROMPTS, *ANSWERS, *sum(PAIRS, ()), "text_pair"} - {"source", "target"}
GENERATION_INPUTS = {*TEXTS, *CONTEXTS, *PROMPTS, *ANSWERS, *OTHER_ANSWERS}
KNOWN_NAMES = {*CLASSIFIER_INPUTS, *GENERATION_INPUTS, *IMAGES, *LABELS}

# For each task kind, groups of default selections. The first group with a match is used.
DEFAULT_INPUTS: dict[str, list[Sequence[tuple[str, ...]]]] = {
    "sentences": [PAIRS, [(name,) for name in TEXTS]],
    "generation": [[(prompt, answer) for prompt in PROMPTS for answer in ANSWERS], [(name,) for name in TEXTS]],
    "images": [[(name,) for name in IMAGES]],
}
MAX_LISTED_NAMES, MAX_NAME_LENGTH = 20, 40


class MissingColumnError(UsageError):
    """No column matches a setting. The message quotes no column name, since the row searched may be data."""


def normalize_name(name: object) -> str:
    return str(name).strip().casefold()


def format_names(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:MAX_NAME_LENGTH]) for name in [*filter(None, names)][:MAX_LISTED_NAMES])


def find_columns(names: Sequence[str], settings: TaskSettings, location: str) -> list[int]:
    """Returns the indices of the input columns, followed by that of the label column if the task has one."""
    present = list(map(normalize_name, names))
    selected = _select_inputs(present, settings, location)
    if settings.kind != "generation":
        selected.append(_select_label(present, settings, location))
    for name in selected:
        if present.count(name) > 1:
            raise UsageError(f"{location} has two columns named '{name}'; rename one")
        if selected.count(name) > 1:
            raise UsageError(f"column '{name}' of {location} is selected twice; check task.columns and task.label")
    return [present.index(name) for name in selected]


def find_schema_columns(names: Sequence[str], settings: TaskSettings, location: str) -> list[str]:
    """Returns the selected names. For formats whose column names cannot be data, so that an error may list them."""
    try:
        return [names[index] for index in find_columns(names, settings, location)]
    except MissingColumnError as error:
        raise UsageError(f"{error}; the columns are {format_names(names)}") from None


def _select_inputs(present: list[str], settings: TaskSettings, location: str) -> list[str]:
    if settings.columns:
        return [_require_column(present, name, "task.columns", location) for name in settings.columns]
    for group in DEFAULT_INPUTS[settings.kind]:
        if matches := [selection for selection in group if set(selection) <= set(present)]:
            candidates = [name for name in present if _is_input_name(name, matches[0], settings)]
            if set(candidates) != set(matches[0]):
                raise UsageError(
                    f"{location} has several columns that fit task.columns ({format_names(candidates)}); "
                    + _get_selection_advice(candidates, settings.kind)
                )
            return list(matches[0])
    example = "'image'" if settings.kind == "images" else "'text'"
    raise MissingColumnError(
        f"{location} has no column that fits task.columns by default, such as {example}; "
        + _get_selection_advice([], settings.kind)
    )


def _is_input_name(name: str, selection: tuple[str, ...], settings: TaskSettings) -> bool:
    """Whether omitting the column `name` could drop a part of the example."""
    if name in selection:
        return True
    if settings.kind == "images":
        return name in IMAGES
    if settings.kind == "sentences":
        return name in CLASSIFIER_INPUTS and name != normalize_name(settings.label)
    # Beside a prompt and a completion, the last word suffices, as in "system_prompt" or "comment_text".
    return (re.split(r"[\W_]", name)[-1] if len(selection) > 1 else name) in GENERATION_INPUTS


def _get_selection_advice(candidates: list[str], kind: str) -> str:
    if kind != "generation":
        return "set task.columns to the image column" if kind == "images" else "set task.columns to one or two texts"
    advice = "set task.columns to all the columns that form the prompt, in order, followed by the completion"
    prompts = [name for name in candidates if name in PROMPTS + CONTEXTS]
    answers = [name for name in candidates if name in ANSWERS]
    # No example beside a column such as "text", which may be a part of the prompt or a copy of the whole example.
    if len(answers) == 1 and len(prompts) == len(candidates) - 1 > 0:
        return f"{advice}, as in task.columns={','.join(prompts + answers)}"
    return advice


def _select_label(present: list[str], settings: TaskSettings, location: str) -> str:
    if settings.label:
        return _require_column(present, settings.label, "task.label", location)
    matches = [name for name in LABELS if name in present]
    if not matches:
        raise MissingColumnError(
            f"{location} has no column that fits task.label by default, such as 'label'; "
            "set task.label to the label column"
        )
    if len(matches) > 1:
        raise UsageError(
            f"{location} has several columns that fit task.label; set it to one of {format_names(matches)}"
        )
    return matches[0]


def _require_column(present: list[str], name: str, key: str, location: str) -> str:
    if normalize_name(name) not in present:
        raise MissingColumnError(f"{location} has no column named {name!r}; check {key}")
    return normalize_name(name)
