"""Reads JSON Lines, and JSON files that hold one array of objects."""

import io
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dpbench.errors import UsageError
from dpbench.settings import TaskSettings
from dpbench.tasks.cells import SourceRow
from dpbench.tasks.columns import find_columns, find_schema_columns, normalize_name
from dpbench.tasks.text_files import read_lines

MAX_ARRAY_LENGTH = 2**28  # characters; an array is parsed whole


def read_json(path: Path, settings: TaskSettings) -> Iterator[SourceRow]:
    """Accepts either layout under any suffix, since `datasets` and Spark write JSON Lines to `.json` files."""
    # Declared labels may differ only in spelling, as 250.0 and 250.00 do.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str) if settings.labels else json.JSONDecoder()
    lines = read_lines(path, settings.encoding)
    for blank_count, first_line in enumerate(lines):
        if first_line.strip():
            parse = _parse_array if first_line.lstrip().startswith("[") else _parse_lines
            objects = parse(chain(["\n"] * blank_count, [first_line], lines), decoder, path)
            yield from _select_fields(objects, settings, path)
            return


def _parse_lines(lines: Iterable[str], decoder: json.JSONDecoder, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        location = f"line {line_number} of '{path}'"
        try:
            row = decoder.decode(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise UsageError(f"{location} is not a JSON object; write one object on each line, or one array of objects")
        yield location, row


def _parse_array(lines: Iterable[str], decoder: json.JSONDecoder, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    text = io.StringIO()
    for line in lines:
        if text.tell() + len(line) > MAX_ARRAY_LENGTH:
            raise UsageError(
                f"'{path}' has more than {MAX_ARRAY_LENGTH:,} characters, the limit for a JSON array; "
                "write one object on each line"
            )
        text.write(line)
    try:
        rows = decoder.decode(text.getvalue())
    except json.JSONDecodeError as error:
        raise UsageError(f"line {error.lineno} of '{path}' is not valid JSON ({error.msg}); correct it") from None
    except (ValueError, RecursionError):
        raise UsageError(f"'{path}' has a value that is too long or too deeply nested; remove it") from None
    for item_number, row in enumerate(rows, start=1):
        location = f"item {item_number} of '{path}'"
        if not isinstance(row, dict):
            raise UsageError(f"{location} is not a JSON object; give each row as an object with named fields")
        yield location, row


def _select_fields(
    objects: Iterator[tuple[str, dict[str, Any]]], settings: TaskSettings, path: Path
) -> Iterator[SourceRow]:
    """Objects may omit fields, so each new set of keys is checked for a field that makes the selection ambiguous."""
    column_names: list[str] = []
    first_objects = list(islice(objects, 2))
    # Keys that differ between objects may be data, as in {"a text": "its label"}, so no error may list them.
    has_schema = len(first_objects) == 2 and first_objects[0][1].keys() == first_objects[1][1].keys()
    # A part of a prompt may be absent from any row, but not from all.
    unseen_parts = {normalize_name(name): name for name in settings.columns[:-1] if len(settings.columns) > 2}

    @lru_cache(64)
    def resolve_keys(keys: tuple[str, ...]) -> list[str]:
        present = set(map(normalize_name, keys))
        absent = [name for name in column_names or unseen_parts.values() if normalize_name(name) not in present]
        names = [*keys, *absent]
        if has_schema:
            selected = find_schema_columns(names, settings, f"'{path}'")
        else:
            selected = [names[index] for index in find_columns(names, settings, f"'{path}'")]
        for name in present:
            unseen_parts.pop(name, None)
        column_names[:] = column_names or selected
        if list(map(normalize_name, selected)) != list(map(normalize_name, column_names)):
            raise UsageError(f"the rows of '{path}' differ in the columns that fit task.columns; set it")
        return selected

    for location, row in chain(first_objects, objects):
        yield SourceRow(location, [row.get(key) for key in resolve_keys(tuple(row))], column_names)
    if column_names and unseen_parts:
        raise UsageError(f"'{path}' has no column named {next(iter(unseen_parts.values()))!r}; check task.columns")
