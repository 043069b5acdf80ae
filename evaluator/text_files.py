"""Reads a user's text file: UTF-8, or UTF-16 with a byte order mark, as PowerShell's `>` writes it."""

import re
from pathlib import Path
from typing import BinaryIO

import webencodings

from .protocol import UsageError


def read(path: Path, what: str, max_bytes: int) -> str:
    """`what` names the file in an error, such as "seed file"."""
    try:
        with path.open("rb") as file:
            return decode(file, f"{what} {path}", max_bytes)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None


def decode(file: BinaryIO, what: str, max_bytes: int) -> str:
    """The text has no byte order mark, and its line endings are plain newlines."""
    if len(data := file.read(max_bytes + 1)) > max_bytes:
        raise UsageError(f"The {what} is over {max_bytes:,} bytes. Check that it is the right file.")
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"Cannot read the {what}, line {line}: this is not UTF-8 text. Save it as UTF-8."
        ) from None
    return re.sub(r"\r\n?", "\n", text)
