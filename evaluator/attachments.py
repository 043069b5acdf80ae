"""A task's large files, such as a module's weights. A problem names them by digest. A run has a copy."""

import contextlib
import hashlib
import os
import re
import shutil
from pathlib import Path

from .protocol import Problem, UsageError
from .sandbox import builds

KEPT = 16  # In the cache, where judges read them.


def path(digest: str) -> Path:
    return builds.root() / "attachments" / digest


def put(content: bytes) -> str:
    file = path(digest := hashlib.sha256(content).hexdigest()[:24])
    file.parent.mkdir(mode=0o700, exist_ok=True)
    (draft := file.with_suffix(f".{os.getpid()}")).write_bytes(content)
    draft.replace(file)
    with contextlib.suppress(FileNotFoundError):  # Another process is at work in the cache.
        for old in sorted(file.parent.iterdir(), key=lambda each: each.stat().st_mtime)[:-KEPT]:
            old.unlink()
    return digest


def of(problem: Problem) -> list[str]:
    return [digest for digest in problem.spec.get("attachments", ()) if re.fullmatch(r"[0-9a-f]+", digest)]


def save(problem: Problem, folder: Path) -> None:
    for digest in of(problem):
        shutil.copyfile(path(digest), folder / f"{digest}.bin")


def restore(problem: Problem, folder: Path) -> None:
    """Put a run's copies where this machine's judges look."""
    for digest in of(problem):
        if path(digest).is_file():
            path(digest).touch()
        elif not (file := folder / f"{digest}.bin").is_file() or put(file.read_bytes()) != digest:
            raise UsageError(f"{file}, which holds the task's weights, is missing or damaged. Restore it.")
