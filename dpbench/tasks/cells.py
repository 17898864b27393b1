"""Validates the cells of a user's rows and converts them to text or images. No message quotes a cell."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from dpbench.errors import UsageError

MAX_PIXELS = 2**27
FORMULA_ERRORS = {"#N/A", "#REF!", "#NAME?", "#VALUE!", "#DIV/0!", "#NULL!", "#NUM!", "#ERROR!", "#SPILL!", "#CALC!"}
PROMPT_SEPARATOR = "\n\n"


class SourceRow(NamedTuple):
    """A row as a reader yields it, before validation."""

    location: str  # for messages, such as "row 3 of 'a.csv'"
    cells: list[Any]  # the inputs, followed by the label if the task has one
    column_names: list[str]  # of `cells`; empty for an image directory
    label_location: str = ""  # replaces `location` in messages about the label, if `location` contains the label


def format_cell(value: Any, role: str, location: str) -> str:
    """Returns a scalar as text, and a missing value as the empty string."""
    if isinstance(value, dict | list | bytes):
        raise UsageError(f"the {role} in {location} is a {type(value).__name__}; make it text or a number")
    text = "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"the {role} in {location} has an unpaired surrogate; correct its encoding")
    return text.replace("\r\n", "\n")


def parse_text(value: Any, role: str, location: str) -> str:
    """Returns non-blank text, with its surrounding whitespace."""
    text = format_cell(value, role, location)
    if not text.strip():
        raise UsageError(f"{location} has no {role}; fill it in, or remove the row")
    if text.strip() in FORMULA_ERRORS:
        raise UsageError(
            f"the {role} in {location} is a formula error such as #N/A; correct the cell, or remove the row"
        )
    return text


def join_prompt(values: Sequence[Any], location: str) -> str:
    """Joins the prompt columns. Some may be blank, as Alpaca's `input` often is, but not all."""
    parts = [
        parse_text(value, "prompt", location) for value in values if format_cell(value, "prompt", location).strip()
    ]
    return parse_text(PROMPT_SEPARATOR.join(parts), "prompt", location)


def parse_image(value: Any, size: int, location: str, composite: bool = True) -> tuple[bytes, Image.Image]:
    """Returns a file for `open_image` (the original, or the resized pixels if smaller) and the full-size image."""
    stored = (value.get("bytes") or value.get("path")) if isinstance(value, dict) else value
    if isinstance(value, dict) and isinstance(stored, str) and Path(stored).is_absolute():  # in the hub's cache
        stored = Path(stored).read_bytes()
    if not isinstance(stored, bytes):
        raise UsageError(
            f"{location} holds no image; give a directory for each class, or Parquet with the files' bytes"
        )
    try:
        image = _decode_image(stored, composite)
    except UsageError as error:
        raise UsageError(f"{location} {error}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise UsageError(f"{location} is not a whole image of at most {MAX_PIXELS:,} pixels; remove it") from None
    pixels = io.BytesIO()
    _resize_image(image, size).save(pixels, "PPM")
    return min(stored, pixels.getvalue(), key=len), image


def open_image(stored: bytes, size: int, composite: bool = True) -> Image.Image:
    return _resize_image(_decode_image(stored, composite), size)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Composites transparent pixels onto white. Their own colour is arbitrary, and usually black."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _decode_image(stored: bytes, composite: bool) -> Image.Image:
    image = Image.open(io.BytesIO(stored))
    if image.width * image.height > MAX_PIXELS:
        raise ValueError
    if image.mode.startswith(("I", "F")):  # converting would clip the values
        raise UsageError("has more than 8 bits a channel; rescale it to 8 bits")
    upright = ImageOps.exif_transpose(image)
    return convert_to_rgb(upright) if composite else upright.convert("RGB")


def _resize_image(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), Image.Resampling.BILINEAR)
