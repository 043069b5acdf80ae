"""Reads a GPU MODE problem set: the YAML file that gives each of its problems a leaderboard."""

import contextlib
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ...protocol import Json, UsageError
from .. import sources
from . import document


def listing(folder: Path) -> Json:
    """The problem's entry, with its leaderboard's name, GPUs and deadline. Empty if no set lists it."""
    for root in folder.parents[:3]:
        for path in sorted(root.glob("*.y*ml")):
            with contextlib.suppress(UsageError):  # The folder may hold unrelated YAML files.
                if folder.name in sources.text(path, document.MAX_BYTES):
                    for entry in _entries(document.read(path)):
                        if os.path.normpath(root / str(entry.get("directory"))) == str(folder):
                            return entry
    return {}


def gpus(fields: Json) -> list[str]:
    """The `gpus` of an entry, or of a task.yml."""
    value = fields.get("gpus")
    names = value if isinstance(value, list) else [value]
    return [sources.safe_name(name) for name in names if isinstance(name, str)]


def deadline(entry: Json) -> str | None:
    """In ISO 8601. As on the leaderboard, times are in UTC, and a date alone is the start of that day."""
    written = str(entry.get("deadline")).strip()  # Without quotes, YAML has read it as a date already.
    for form in ("%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S"):
        with contextlib.suppress(ValueError):
            return datetime.strptime(written, form).replace(tzinfo=UTC).isoformat()
    return None


def _entries(fields: Any) -> list[Json]:
    entries = fields.get("problems") if isinstance(fields, dict) else None
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
