"""Pygments, a line at a time, since a run's programs share most of their lines."""

import functools
import itertools
import re
from collections.abc import Iterator

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, Operator, String, _TokenType

Span = tuple[str, str]  # A class of `report.css`, and its text.
LONGEST = 500  # Characters of a line that are looked at.
CLASSES: dict[_TokenType, str] = {
    Comment.Preproc: "keyword",
    Comment: "comment",
    Keyword.Type: "builtin",
    Keyword: "keyword",
    Operator.Word: "keyword",
    String: "string",
    Number: "literal",
    Name.Builtin: "builtin",
    Name.Decorator: "function",
    Name.Function: "function",
    Name.Class: "function",
}
QUOTES = re.compile("\"\"\"|'''")
NATIVE = re.compile(r"__global__|__device__|#include|;\n")
_lexer = functools.cache(get_lexer_by_name)


def languages(source: str) -> list[str]:
    """For each line. The kernel itself is often CUDA or C inside one of Python's long strings."""
    found, line, position, opening = ["python"] * (source.count("\n") + 1), 0, 0, None
    for quotes in QUOTES.finditer(source):
        if opening and quotes[0] != opening:
            continue
        text, position = source[position : quotes.start()], quotes.end()
        count = text.count("\n")
        if opening and count:
            inside = list(_native(text)) if NATIVE.search(text) else ["string"] * (count + 1)
            found[line + 1 : line + count + 1] = [*inside[1:-1], "string"]
        line, opening = line + count, None if opening else quotes[0]
    return found


def _native(body: str) -> Iterator[str]:
    if "/*" not in body:
        yield from ["cuda"] * (body.count("\n") + 1)
        return
    in_comment = False
    for line in body.split("\n"):
        yield "comment" if in_comment else "cuda"
        if "/*" in line or "*/" in line:
            in_comment = line.rfind("/*") > line.rfind("*/")


def spans(line: str, language: str) -> list[Span]:
    if language in ("string", "comment"):
        return [(language, line)]
    if len(line) > LONGEST:
        return [("", line)]
    tokens = _lexer(language).get_tokens_unprocessed(line + "\n")
    runs = itertools.groupby(tokens, lambda token: _class(token[1]))
    merged = ((kind, "".join(token[2] for token in run).removesuffix("\n")) for kind, run in runs)
    return [span for span in merged if span[1]]


@functools.cache
def _class(token: _TokenType) -> str:
    return next((name for kind, name in CLASSES.items() if token[: len(kind)] == kind), "")
