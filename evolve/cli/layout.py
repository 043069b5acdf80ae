"""Tables, CSV and code for the commands that only read."""

import csv
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

from ..evaluator.protocol import Result
from ..support.text import microseconds, plain
from . import terminal

NARROWEST, WIDEST = 24, 200  # The width of a shortened last column: on a narrow terminal, and in a pipe.
MAX_COLOURED = 100_000  # Characters. Pygments takes too long over more.


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), cut: bool = True) -> str:
    """One line for each row. With `cut`, the last column is shortened to fit."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # Each column is one cell of many lines, which Rich lays out faster than a cell for each row.
    columns = [[" ".join(plain(cell).split()) for cell in column] for column in zip(*rows, strict=True)]
    grid, console = Table.grid(padding=(0, 2)), Console(width=sys.maxsize)
    for index in range(len(columns)):
        grid.add_column(justify="right" if index in right else "left", no_wrap=True)
    grid.add_row(*(Text("\n".join(column)) for column in columns))
    if cut and columns:
        grid.columns[-1].max_width = NARROWEST
        spare = shutil.get_terminal_size().columns - console.measure(grid).maximum
        grid.columns[-1].max_width = NARROWEST + max(spare, 0) if sys.stdout.isatty() else WIDEST
    lines = console.render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def section(title: str, body: str) -> None:
    """The body is indented, so that a model's text cannot pass for a heading."""
    if body:
        terminal.say(f"\n{title}\n{textwrap.indent(plain(body).rstrip(), '  ')}")


def code(text: str, language: str, numbered: bool = False) -> None:
    """In colour on a terminal, and as it is anywhere else."""
    text = plain(text)
    coloured = sys.stdout.isatty() and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
    if coloured and len(text) <= MAX_COLOURED:
        from pygments import format, lex
        from pygments.formatters import TerminalFormatter
        from pygments.lexers import get_lexer_by_name

        text = format(lex(text, get_lexer_by_name(language, stripnl=False)), TerminalFormatter())
    lines = text.removesuffix("\n").split("\n")
    print("\n".join(f"{n:>5}  {line}" if numbered else line for n, line in enumerate(lines, 1)), flush=True)


def say_csv(rows: Iterable[Sequence[object]]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerows(
        [_escape_formula(cell) for cell in row] for row in rows
    )
    sys.stdout.flush()


def _escape_formula(cell: object) -> object:
    """A spreadsheet takes text that starts with one of these for a formula."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + plain(cell)


def case_times(result: Result) -> list[str]:
    """A line for each timed case."""
    rows = [
        [c.case, microseconds(c.time_us), f"baseline {microseconds(c.baseline_us)}"] for c in result.cases
    ]
    return [f"  {row}" for row in table(rows, right=(1,)).splitlines()]
