"""Errors that the user can put right, worded as one line."""

import math
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from numbers import Integral, Real

# Substrings of an allocation failure's message. The CPU allocator of torch raises a plain RuntimeError.
OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate", "ALLOC_FAILED")


class UsageError(ValueError):
    """A setting, model or data set that cannot be used. The message names the cause and a way out."""


def unknown(what: str, given: object, choices: Iterable[str], otherwise: str = "") -> UsageError:
    known = sorted(choices)
    close = get_close_matches(str(given).lower(), known, n=1)
    hint = f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(known)}."
    return UsageError(f"unknown {what} '{given}'; {hint} {otherwise}".strip())


def require_choice(what: str, given: object, choices: Collection[str]) -> None:
    if given not in choices:
        raise unknown(what, given, choices)


def require_count(what: str, given: object, most: float = math.inf) -> None:
    if isinstance(given, bool) or not isinstance(given, Integral) or not 1 <= int(given) <= most:
        span = "of at least 1" if most == math.inf else f"from 1 to {most:,}"
        raise UsageError(f"{what} must be a whole number {span}, not {given!r}")


def require_positive(what: str, given: object) -> None:
    if not isinstance(given, Real) or not 0 < float(given) < math.inf:
        raise UsageError(f"{what} must be a finite number above 0, not {given!r}")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
