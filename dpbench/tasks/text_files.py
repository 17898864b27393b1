"""Decodes a text file, which may be compressed."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from dpbench.errors import UsageError

MAX_LINE_LENGTH = 2**28  # characters; a JSON array may be a single line
UNDECODED = re.compile("[\udc80-\udcff]")


def _open_zstandard(path: Path, mode: str) -> Any:
    import pyarrow  # the standard library has no Zstandard before Python 3.14

    return pyarrow.input_stream(path, compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def get_format_suffix(path: Path) -> str:
    """Returns '.csv' for both 'a.CSV' and 'a.csv.gz'."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yields the lines without a byte-order mark, and with every line ending as a line feed."""
    encoding = encoding or "UTF-8"
    binary = DECOMPRESSORS.get(path.suffix.lower(), Path.open)(path, "rb")
    advice = "if the whole file has another encoding, set task.encoding to it, such as cp1252 or utf-16"
    with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as file:
        for line_number in count(1):
            try:
                line = file.readline(MAX_LINE_LENGTH + 1)
            except UnicodeError:
                raise UsageError(f"'{path}' is not {encoding}; {advice}") from None
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                if getattr(error, "errno", None):
                    raise
                raise UsageError(f"'{path}' is not a whole {path.suffix} file; copy or compress it again") from None
            if not line:
                return
            if len(line) > MAX_LINE_LENGTH:
                raise UsageError(
                    f"line {line_number} of '{path}' has more than {MAX_LINE_LENGTH:,} characters; "
                    "write one row on each line"
                )
            if UNDECODED.search(line):
                raise UsageError(f"line {line_number} of '{path}' is not {encoding}; {advice}")
            if "\0" in line:
                problem = f"line {line_number} of '{path}' has a NUL character"
                raise UsageError(f"{problem}, so it is not {encoding}; remove it, or {advice}")
            yield line.removeprefix("\ufeff") if line_number == 1 else line
