"""The scripts' common options, and tables that are printed row by row."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evolve.evaluator.protocol import UsageError


class Tables:
    """Each row reaches the terminal and the JSON file at once, so a script that is cut off loses little."""

    def __init__(self, card: str, path: Path | None) -> None:
        self._card, self._path = card, path
        self._tables: list[dict[str, Any]] = []
        self._save()

    def table(self, title: str, *columns: str) -> None:
        self._columns = columns
        self._tables.append({"title": title, "rows": [], "notes": []})
        print(
            f"\n{title} ({self._card})\n\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}", flush=True
        )

    def row(self, *cells: object, **details: object) -> None:
        """The `details` go to the JSON file only."""
        self._tables[-1]["rows"].append(dict(zip(self._columns, cells, strict=True)) | details)
        print(f"| {' | '.join(map(cell, cells))} |", flush=True)
        self._save()

    def note(self, text: str) -> None:
        self._tables[-1]["notes"].append(text)
        print(f"\n{text}", flush=True)
        self._save()

    def _save(self) -> None:
        if self._path:
            write(self._path, json.dumps({"card": self._card, "tables": self._tables}, indent=1))


def cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:#.4g}"
    return "" if value is None else " ".join(str(value).split()).replace("|", r"\|")


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give --json another path.") from None


def options(doc: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    return parser


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
