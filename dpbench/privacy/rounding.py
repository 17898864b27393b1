"""Directed rounding for display: an upper bound (ε, δ) rounds up, and a lower bound rounds down."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

DISPLAY_DIGITS = 4


def round_bound(value: float, digits: int, *, upper: bool) -> float:
    """Rounds to `digits` significant digits, and never to fewer than the integer part has.

    The arithmetic is decimal, because a binary `value * 10**decimals` can round to the wrong side.
    """
    if not math.isfinite(value):
        return value
    decimal = Decimal(repr(float(value)))
    context = Context(max(digits, decimal.adjusted() + 1), ROUND_CEILING if upper else ROUND_FLOOR)
    return float(context.plus(decimal))


def round_up(epsilon: float | str) -> str:
    """Formats an upper bound on ε, such as a record's, which may be the string "inf"."""
    return _format_fixed_point(round_bound(float(epsilon), DISPLAY_DIGITS, upper=True))


def round_down(epsilon: float | str) -> str:
    """Formats a lower bound on ε, such as an audit's."""
    return _format_fixed_point(round_bound(float(epsilon), DISPLAY_DIGITS, upper=False))


def format_delta(delta: float) -> str:
    return f"{round_bound(delta, 3, upper=True):g}"


def format_guarantee(epsilon: float | str, delta: float) -> str:
    return f"ε = {round_up(epsilon)} at δ = {format_delta(delta)}"


def _format_fixed_point(value: float) -> str:
    if value == 0:
        return "0"
    if math.isinf(value):
        return "∞"
    decimals = max(0, DISPLAY_DIGITS - 1 - Decimal(repr(value)).adjusted())
    return f"{value:.{decimals}f}"
