"""The system calls that Python does not wrap."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

NEW_MOUNTS, NEW_IPC, NEW_USER, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
BIND, RECURSIVE, PRIVATE, NO_SUID_DEV_EXEC = 0x1000, 0x4000, 0x40000, 0xE
SET_PARENT_DEATH_SIGNAL, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVILEGES = 1, 36, 38

# These have the same numbers on every architecture.
MOUNT_SETATTR, LANDLOCK_CREATE, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT = 442, 444, 445, 446

LANDLOCK_READ = 0b1101  # Execute, read a file, list a folder.
LANDLOCK_FILE = 0b1100_0000_0000_0111  # The rights that apply to something that is no folder.

libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | None) -> int:
    result: int = getattr(libc, name)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}{arguments}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def mount(source: Path | str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    call("mount", os.fsencode(source), bytes(target), kind.encode() or None, flags, options.encode() or None)


def make_read_only(target: Path) -> None:
    """Covers the mounts below `target` too."""
    attributes, at_cwd, at_recursive = struct.pack("4Q", 1, 0, 0, 0), -100, 0x8000
    call("syscall", MOUNT_SETATTR, at_cwd, bytes(target), at_recursive, attributes, len(attributes))


def drop_capabilities() -> None:
    """For good: without new privileges, not even root regains them by `exec`."""
    prctl(SET_NO_NEW_PRIVILEGES, 1)
    call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))


def landlock(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """Refuse every other path, and signals to processes outside, as far as this kernel's Landlock can."""
    version = call("syscall", LANDLOCK_CREATE, None, 0, 1)
    everything = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    scope_signals = 2 if version >= 6 else 0
    attributes = struct.pack("3Q", everything, 0, scope_signals)
    rules = call("syscall", LANDLOCK_CREATE, attributes, len(attributes), 0)
    for paths, rights in ((readable, LANDLOCK_READ), (writable, everything)):
        for path in paths:
            fd = os.open(path, os.O_PATH)
            allowed = rights if path.is_dir() else rights & LANDLOCK_FILE
            call("syscall", LANDLOCK_ADD_RULE, rules, 1, struct.pack("=Qi", allowed, fd), 0)
            if path.parts[1] != "proc":  # An entry of /proc keeps its identity only while it is open.
                os.close(fd)
    call("syscall", LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)
