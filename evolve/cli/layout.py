"""Tables, CSV and code for the commands that only read."""

from __future__ import annotations

import csv
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

from ..support.text import plain
from . import terminal

NARROWEST, WIDEST = 24, 200  # What a last column keeps: on the narrowest terminal, and in a file.


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), cut: bool = True) -> str:
    """Each row is one line, and the last column is `cut` to fit."""
    cells = [[" ".join(plain(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    used = sum(width + 2 for width in widths[:-1]) + 2
    room = max(NARROWEST, shutil.get_terminal_size().columns - used) if sys.stdout.isatty() else WIDEST
    lines = []
    for row in cells:
        if cut and len(row[-1]) > room:
            row[-1] = row[-1][: room - 1] + "…"
        padded = (
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        )
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def section(title: str, body: str) -> None:
    """The body is indented, so that a model's text cannot pass for a heading."""
    if body:
        terminal.say(f"\n{title}\n{textwrap.indent(plain(body).rstrip(), '  ')}")


def code(text: str, language: str, numbered: bool = False) -> None:
    """In colour on a terminal, and as it is anywhere else."""
    text = plain(text)
    if sys.stdout.isatty() and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb":
        from pygments import format, lex
        from pygments.formatters import TerminalFormatter
        from pygments.lexers import get_lexer_by_name

        text = format(lex(text, get_lexer_by_name(language, stripnl=False)), TerminalFormatter())
    lines = text.removesuffix("\n").split("\n")
    print("\n".join(f"{n:>5}  {line}" if numbered else line for n, line in enumerate(lines, 1)), flush=True)


def say_csv(rows: Iterable[Sequence[object]]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    sys.stdout.flush()


def _inert(cell: object) -> object:
    """A spreadsheet takes text that starts with one of these for a formula."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + plain(cell)
