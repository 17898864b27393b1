"""Two sets of records side by side. A change is flagged only where it is beyond the noise of its measurement."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dpbench.privacy.rounding import format_delta, format_guarantee
from dpbench.records import Record, digest, flatten
from dpbench.report.tables import labels

# The relative change within which each metric counts as the same. Less is better for all of them.
SLACK = {"flops": 0.0, "peak_tensor_bytes": 0.0, "error": 0.001, "peak_memory_bytes": 0.1, "perplexity": 0.1}
SAMPLES = {"step_s": "step_samples_s", "setup_s": "setup_samples_s"}
PRIVACY_SLACK = 0.02
DEVIATIONS = 3
TOLERANCE = 0.25  # of times, which differ by about this much between runs on a shared machine


class Change(NamedTuple):
    metric: str
    base: Any
    head: Any
    worse: bool


class Comparison(NamedTuple):
    markdown: str
    pairs: int
    regressions: int


def compare(base: list[Record], head: list[Record], tolerance: float = TOLERANCE) -> Comparison:
    """Records pair up by their settings, and the latest of each counts. A run that `head` lacks is a regression."""
    shared = set.intersection(*({key for each in side for key in flatten(each["config"])} for side in (base, head)))
    before, after = ({_cell(each, shared): each for each in sorted(side, key=_age)} for side in (base, head))
    names = {}
    for job in {each["job"] for each in before.values()}:
        cells = [cell for cell, each in before.items() if each["job"] == job]
        for cell, label in zip(cells, labels([before[cell] for cell in cells])):
            names[cell] = " ".join([job, *(f"{key}={value}" for key, value in label.items())])
    changes = [
        (names[cell], change) for cell in before for change in _changes(before[cell], after.get(cell), tolerance)
    ]
    pairs, regressions = before.keys() & after.keys(), sum(change.worse for _, change in changes)
    lines = [f"{len(pairs)} runs compared: {regressions} regressions, {len(changes) - regressions} improvements."]
    if elsewhere := sum(not _same_machine(before[cell], after[cell]) for cell in pairs):
        lines.append(f"{elsewhere} ran on other hardware, so their time and process memory are left out.")
    if changes:
        lines += ["", "| Run | Metric | Base | Head | Verdict |", "|---|---|---|---|---|"]
    for name, change in sorted(changes, key=lambda each: (not each[1].worse, each[0])):
        cells = [_escaped(name), f"`{change.metric}`", _shown(change.base), _shown(change.head)]
        lines.append(f"| {' | '.join(cells)} | {'**regression**' if change.worse else 'improvement'} |")
    return Comparison("\n".join(lines), len(pairs), regressions)


def _cell(record: Record, shared: set[str]) -> str:
    """Without the settings that only one of the two releases knows."""
    return digest({key: value for key, value in flatten(record["config"]).items() if key in shared})


def _age(record: Record) -> str:
    return record.get("finished", "")


def _same_machine(base: Record, head: Record) -> bool:
    return base["env"].get("hardware") == head["env"].get("hardware")


def _changes(base: Record, head: Record | None, tolerance: float) -> Iterator[Change]:
    status = head["status"] if head else "missing"
    if head is None or "ok" not in (base["status"], status) or base["status"] != status:
        if "ok" in (base["status"], status):
            yield Change("status", base["status"], status, status != "ok")
        return
    old, new, timed = base["metrics"], head["metrics"], _same_machine(base, head)
    for name, slack in SLACK.items():
        if old.get(name) and new.get(name) and (timed or name != "peak_memory_bytes"):
            yield from _beyond(name, float(old[name]), float(new[name]), slack)
    for name, samples in SAMPLES.items():
        if (
            timed
            and samples in old
            and (min(new[samples]) > max(old[samples]) or max(new[samples]) < min(old[samples]))
        ):
            yield from _beyond(name, old[name], new[name], tolerance)
    yield from _list_privacy_changes(base["privacy"], head["privacy"])
    if "bleu" in old and "bleu" in new:
        yield from (each._replace(worse=not each.worse) for each in _beyond("bleu", old["bleu"], new["bleu"], 0.1))
    if all("accuracy" in each and each.get("eval_examples") for each in (old, new)):
        variance = sum(each["accuracy"] * (1 - each["accuracy"]) / each["eval_examples"] for each in (old, new))
        if abs(new["accuracy"] - old["accuracy"]) > DEVIATIONS * math.sqrt(variance):
            yield Change("accuracy", old["accuracy"], new["accuracy"], new["accuracy"] < old["accuracy"])
    if old.get("exceeds_reported") != new.get("exceeds_reported"):
        yield Change("exceeds_reported", old["exceeds_reported"], new["exceeds_reported"], new["exceeds_reported"])


def _list_privacy_changes(base: dict[str, Any], head: dict[str, Any]) -> Iterator[Change]:
    """A change of ε or of the noise is a regression in either direction: a lower ε may be a broken accountant."""
    for name in ("epsilon", "delta", "noise_multiplier"):
        if base.get(name) is None or head.get(name) is None:
            continue
        for change in _beyond(name, float(base[name]), float(head[name]), PRIVACY_SLACK):
            if name == "epsilon":
                before, after = (format_guarantee(side["epsilon"], side["delta"] or 0.0) for side in (base, head))
                yield Change(name, before, after, worse=True)
            elif name == "delta":
                yield Change(name, format_delta(change.base), format_delta(change.head), change.worse)
            else:
                yield change._replace(worse=True)


def _beyond(name: str, base: float, head: float, slack: float) -> Iterator[Change]:
    if max(base, head) > (1 + slack) * min(base, head):
        yield Change(name, base, head, head > base)


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))
