"""A program as text: its knobs, and the digests that tell two programs, or two structures, apart."""

from __future__ import annotations

import ast
import codecs
import functools
import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .evaluator.protocol import UsageError

MAX_BYTES = 2_000_000
Value = bool | int | float | str | None
KNOB = re.compile(
    r"^(?P<name>[A-Za-z_]\w*)[ \t]*(?::[^=\n]+)?=[ \t]*(?P<value>[^\n]+?)[ \t]*#[ \t]*knob:(?P<choices>.*)$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Knob:
    value: Value
    choices: tuple[Value, ...]  # The value is among them.


def knobs(source: str) -> dict[str, Knob]:
    """A line that only looks like a knob is an ordinary line."""
    return {line["name"]: knob for line in KNOB.finditer(source) if (knob := _knob(line))}


def settings(source: str) -> dict[str, Value]:
    return {name: knob.value for name, knob in knobs(source).items()}


def with_knobs(source: str, values: Mapping[str, Value]) -> str:
    def turn(line: re.Match[str]) -> str:
        knob = _knob(line)
        if not knob or (value := values.get(line["name"], knob.value)) == knob.value:
            return line[0]
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
        return source[line.start() : line.start("value")] + text + source[line.end("value") : line.end()]

    return KNOB.sub(turn, source)


def digest(source: str) -> str:
    return hashlib.sha256(source.encode(errors="replace")).hexdigest()[:16]


@functools.lru_cache(maxsize=4)
def fingerprint(source: str) -> str:
    """The same for two programs that differ only in comments and layout. A knob's choices are no comment."""
    declared = {line["name"]: line["choices"].split() for line in KNOB.finditer(source)}
    return digest(_syntax(source) + repr(declared))


def structure(source: str) -> str:
    """The same for two programs that differ only in how their knobs are set."""
    return fingerprint(with_knobs(source, dict.fromkeys(knobs(source), "")))


def read(path: Path, what: str) -> str:
    """A user's text file, however their editor saved it."""
    try:
        with path.open("rb") as file:
            return decode(file, f"{what} {path}")
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None


def decode(file: BinaryIO, what: str) -> str:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise UsageError(f"The {what} is over {MAX_BYTES:,} bytes. Check that it is the right file.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell's `>` writes.
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UsageError(f"The {what} is not UTF-8 (at byte {error.start}). Save it as UTF-8.") from None


def _knob(line: re.Match[str]) -> Knob | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(line["value"])
            choices = ast.literal_eval(f"[{line['choices']}\n]")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    if not isinstance(choices, list) or not all(isinstance(choice, Value) for choice in (value, *choices)):
        return None
    return Knob(value, tuple(dict.fromkeys([*choices, value])))


def _syntax(source: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _outline(ast.parse(source))
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return source


def _outline(node: object) -> str:
    """As `ast.dump`, less the empty fields that each Python adds to, since a run moves between machines."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = (
            f"{name}={_outline(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])
        )
        return f"{type(node).__name__}({', '.join(fields)})"
    return f"[{', '.join(map(_outline, node))}]" if isinstance(node, list) else ascii(node)
