"""A program as text: its knobs, and the digests that tell two programs, or two structures, apart."""

import ast
import functools
import hashlib
import io
import json
import re
import tokenize
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..evaluator import text_files
from .knobs import KNOB_COMMENT, Declarations, Knob, Value, find

MAX_BYTES = 2_000_000
# Python takes many seconds to parse 2 MB of dense code, so a program past these limits is not parsed.
MAX_LINES = 100_000
MAX_TOKENS = 30_000
MAX_WARNINGS = 5


@dataclass(frozen=True)
class _Reading:
    declarations: Declarations
    fingerprint: str
    structure: str


class _TooLong(Exception):
    pass


def knobs(source: str) -> dict[str, Knob]:
    """A program that does not parse has none."""
    return dict(_reading(source).declarations.knobs)


def settings(source: str) -> dict[str, Value]:
    return {name: knob.value for name, knob in knobs(source).items()}


def knob_warnings(source: str) -> list[str]:
    """The first few lines that look like knobs and cannot be tuned, each with its cause and remedy."""
    faults = sorted(_reading(source).declarations.faults.items())
    shown = [f"line {number}: {fault}" for number, fault in faults[:MAX_WARNINGS]]
    if rest := faults[MAX_WARNINGS:]:
        shown.append(f"line {rest[0][0]}: from here on, {len(rest):,} more cannot be tuned.")
    return shown


def with_knobs(source: str, values: Mapping[str, Value]) -> str:
    declared = _reading(source).declarations
    lines = source.encode().splitlines(keepends=True)  # `ast` counts columns in bytes.
    for name, knob in reversed(declared.knobs.items()):
        if (value := values.get(name, knob.value)) != knob.value:
            quoted = isinstance(value, str) and value.isprintable()
            text = json.dumps(value, ensure_ascii=False) if quoted else repr(value)
            old = declared.expressions[name]
            first, last = old.lineno - 1, (old.end_lineno or old.lineno) - 1
            before, after = lines[first][: old.col_offset], lines[last][old.end_col_offset :]
            lines[first : last + 1] = [before + text.encode() + after]
    return b"".join(lines).decode()


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def fingerprint(source: str) -> str:
    """The same for two programs that differ only in comments and layout. A knob's choices do count."""
    return _reading(source).fingerprint


def structure(source: str) -> str:
    """The same for two programs that differ only in how their knobs are set."""
    return _reading(source).structure


def read(path: Path, what: str) -> str:
    return text_files.read(path, what, MAX_BYTES)


def decode(file: BinaryIO, what: str) -> str:
    return text_files.decode(file, what, MAX_BYTES)


@functools.lru_cache(maxsize=16)
def _reading(source: str) -> _Reading:
    """Run folders keep the digests, so what goes into them must not change."""
    declared = Declarations()
    try:
        with warnings.catch_warnings(action="ignore"):
            comments, tree = _comments(source), ast.parse(source)
            declared = find(tree, io.StringIO(source, newline=None).readlines(), comments)
        pieces = [*_outline(tree, set(declared.expressions.values())), repr(declared.written)]
        whole = (piece if isinstance(piece, str) else "".join(map(str, _outline(piece))) for piece in pieces)
        blanked = (piece if isinstance(piece, str) else "''" for piece in pieces)
        return _Reading(declared, digest("".join(whole)), digest("".join(blanked)))
    except _TooLong:
        if comment := KNOB_COMMENT.search(source):
            declared.faults[source.count("\n", 0, comment.start()) + 1] = (
                f"no knob is read in a program of over {MAX_TOKENS:,} Python tokens or {MAX_LINES:,} lines. "
                "Shorten it."
            )
    except (ValueError, SyntaxError, tokenize.TokenError, RecursionError, MemoryError):
        pass  # The judge reports a syntax error, with its line.
    text = digest(source + repr(declared.written))
    return _Reading(declared, text, text)


def _comments(source: str) -> dict[int, int]:
    """The column at which a comment starts, by line. Raises `_TooLong` where parsing would be slow."""
    lines = io.StringIO(_simplified(source), newline=None)
    if lines.getvalue().count("\n") > MAX_LINES:
        raise _TooLong
    comments, tokens = {}, 0
    for token in tokenize.generate_tokens(lines.readline):
        if token.type == tokenize.ERRORTOKEN:  # To go on would scan the line again from each character.
            raise SyntaxError(token.string)
        if token.type == tokenize.COMMENT:
            comments[token.start[0]] = token.start[1]
        tokens += 1
        if token.type == tokenize.STRING and token.string[:2].lower().startswith(("f", "rf")):
            tokens += _f_string_cost(token.string)
        if tokens > MAX_TOKENS:
            raise _TooLong
    return comments


def _simplified(source: str) -> str:
    """With `_` for what Python 3.11's `tokenize` refuses or is slow over. Strings and comments stay in place.

    That is: letters outside ASCII, digits, escapes, and all but the start of a very long run of spaces.
    """
    text = source.encode("ascii", "replace").translate(bytes.maketrans(b"?0123456789", b"_" * 11)).decode()
    text = re.sub(r"\\[^\r\n{}]", "__", text)
    return re.sub(
        r"[ \t\f](?<![ \t\f].)[ \t\f]{1000,}+", lambda run: run[0][:1000].ljust(len(run[0]), "_"), text
    )


def _f_string_cost(text: str) -> int:
    """In tokens. Python 3.11 makes one token of an f-string, and scans it from its start for each field."""
    fields = text.replace("{{", "").count("{")
    words = re.subn(r"\w+|\S", "", text, count=MAX_TOKENS)[1]
    return words + fields * (2 + len(text) // 5000) if "{" in text else 0


def _outline(tree: ast.AST, kept: Collection[ast.AST] = ()) -> list[str | ast.AST]:
    """As `ast.dump`, less the empty fields that each Python adds to, since a run moves between machines.

    It comes in pieces of text, among which the `kept` nodes stand as they are.
    """
    pieces: list[str | ast.AST] = []

    def write(node: object) -> None:
        if isinstance(node, list):
            pieces.append("[")
            for index, item in enumerate(node):
                pieces.append(", " if index else "")
                write(item)
            pieces.append("]")
        elif not isinstance(node, ast.AST):
            pieces.append(ascii(node))
        elif node in kept:
            pieces.append(node)
        elif isinstance(node, ast.Constant):
            pieces.append(ascii(node.value))
        else:
            pieces.append(f"{type(node).__name__}(")
            separator = ""
            for name in node._fields:
                if (value := getattr(node, name, None)) not in (None, []):
                    pieces.append(f"{separator}{name}=")
                    write(value)
                    separator = ", "
            pieces.append(")")

    write(tree)
    return pieces
