"""Quotes a user's text for Hydra, so that names, labels and paths are not parsed as numbers, lists or functions."""

import re

QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# A quote is special only around a whole item, and a comma in brackets or parentheses does not end an item.
ITEM = re.compile(rf"\s*((?:{QUOTED})(?=\s*(?:,|\Z))|(?:\[[^][]*\]|\([^()]*\)|[^,])*)\s*(?:,|\Z)")
LIST = re.compile(r"\[((?:[^][]|\[[^][]*\])*)\]")


def quote_string(text: str) -> str:
    """Escapes OmegaConf's interpolations, then Hydra's quotes. Each doubles only the backslashes before it."""
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    escaped = re.sub(r"(\\*)'", r"\1\1\\'", escaped)
    return "'" + re.sub(r"(\\+)\Z", r"\1\1", escaped) + "'"


def quote_text(value: str) -> str:
    """Returns `value` as one string, unless it is already quoted, or is a sweep over quoted strings."""
    items = _split_items(value)
    return value if items and all(re.fullmatch(QUOTED, item) for item in items) else quote_string(value)


def quote_list(value: str) -> str:
    """Returns `a,b` or `[a,b]` as a list of strings, and `[a,b],[c]` as a sweep over such lists."""
    if re.fullmatch(rf"\[\s*(?:{QUOTED})(?:\s*,\s*(?:{QUOTED}))*\s*\]", value):
        return value
    if whole := LIST.fullmatch(value):
        return _format_list(whole[1])
    items = _split_items(value)
    if items and all(map(LIST.fullmatch, items)):
        return ",".join(_format_list(item[1:-1]) for item in items)
    return _format_list(value)


def _format_list(text: str) -> str:
    return f"[{','.join(item if re.fullmatch(QUOTED, item) else quote_string(item) for item in _split_items(text))}]"


def _split_items(text: str) -> list[str]:
    return [item.strip() for item in ITEM.findall(text) if item.strip()]
