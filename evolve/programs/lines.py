"""Small operations on a program's lines, shared by edits and markers."""

from collections.abc import Iterator

Lines = list[str]
MAX_INDENT = 400  # Characters. Shifting copies an indent to every new line.


def non_blank(lines: Lines) -> Lines:
    return [line for line in lines if line.strip()]


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def occurrences(lines: Lines, wanted: Lines) -> Iterator[int]:
    """The rows at which the `wanted` lines occur together."""
    text, needle = "\n".join(["", *lines, ""]), "\n".join(["", *wanted, ""])
    at, row, counted = -1, 0, 0
    while (at := text.find(needle, at + 1)) >= 0:
        row, counted = row + text.count("\n", counted, at), at
        yield row
