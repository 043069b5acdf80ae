"""Paths as people type them, and the remedy for a write that fails."""

import errno
import os
import sqlite3
from pathlib import Path

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SQLITE_FULL = ("SQLITE_FULL", "SQLITE_IOERR_WRITE")  # SQLite reports a spent quota as a failed write.


def user_path(typed: str | Path) -> Path:
    """Expand `~`, which a shell leaves alone in `--option=~/x`. Write `./~` for a folder of that name."""
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 - Path's own raises for an unknown user
    return path.absolute() if str(path).startswith("~") else path


def explain(error: OSError | sqlite3.Error, remedy: str) -> str:
    """The cause of a failed read or write, followed by `remedy` unless the disk is full."""
    cause = getattr(error, "strerror", None) or error
    if getattr(error, "errno", None) in FULL or getattr(error, "sqlite_errorname", None) in SQLITE_FULL:
        remedy = "Free some space on that disk, and try again."
    return f"{cause}. {remedy}"
