"""Compile caches. Each program has its own, so none can spoil another's, and a slow build is done once."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

KEPT = 256  # Of each kind: a flood of quick Triton builds does not push out a `load_inline` one.


def root() -> Path:
    folder = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "evolve"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(tempfile.gettempdir()) / f"evolve-cache-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder.resolve()


def builds_extension(source: str) -> bool:
    return "cpp_extension" in source or "load_inline" in source


@contextlib.contextmanager
def cache(source: str, toolchain: str) -> Iterator[Path]:
    parent = root() / ("extensions" if builds_extension(source) else "kernels")
    folder = parent / hashlib.sha256(f"{toolchain}\0{source}".encode(errors="replace")).hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    with _opened(folder) as fd:
        # Before 2.14, torch waits for ever on the lock file of a build that was killed. Later releases
        # `flock` that file, so removing it while a build runs would let a second one start.
        if _unused(fd):
            for stale in folder.glob("extensions/*/lock"):
                if stale.resolve().is_relative_to(folder) and not stale.is_dir():
                    stale.unlink(missing_ok=True)
        fcntl.flock(fd, fcntl.LOCK_SH)
        yield folder
    _prune(parent)


def unpacked(files: dict[str, str]) -> Path:
    """A folder with these files. It is not a temporary one, which a judge that is killed would leave."""
    folder = root() / "tasks" / hashlib.sha256(repr(files).encode()).hexdigest()[:24]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        draft = folder / f".{os.getpid()}"
        draft.write_text(text, encoding="utf-8")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(folder / name)
    return folder


def _prune(parent: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another judge is pruning.
        if len(folders := list(parent.iterdir())) > KEPT * 1.25:
            for folder in sorted(folders, key=lambda path: path.stat().st_mtime)[:-KEPT]:
                with _opened(folder) as fd:
                    if _unused(fd):
                        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def _unused(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
