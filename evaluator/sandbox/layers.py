"""The protections, each of which works without the others."""

import contextlib
import errno
import os
import resource
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import linux, view

LAYERS = ("user", "network", "mounts", "landlock", "seccomp")
FILE_BYTES = 1 << 30
SCRATCH_BYTES = 4 << 30
FORBIDDEN_CALLS = (
    *("ptrace", "process_vm_writev", "mount", "umount2", "mount_setattr", "move_mount", "open_tree"),
    *("chroot", "pivot_root", "setns", "unshare", "bpf", "io_uring_setup", "keyctl", "add_key"),
    *("reboot", "kexec_load", "init_module", "finit_module", "delete_module", "swapon", "swapoff"),
)


def missing(layers: frozenset[str]) -> list[str]:
    """What a candidate can do on a machine that has only these layers."""
    gaps = [
        ({"network", "seccomp"}, "no network namespace or seccomp: a candidate can use the network"),
        ({"mounts", "landlock"}, "no mount namespace or Landlock: a candidate can read and write your files"),
        ({"mounts"}, "no PID and mount namespaces: a candidate can see other processes and local sockets"),
        ({"landlock"}, "no Landlock: there is no second guard on files and signals"),
        ({"seccomp"}, "no seccomp (it needs libseccomp): system calls are not filtered"),
    ]
    return [gap for closers, gap in gaps if not closers & layers]


def isolate(layers: frozenset[str]) -> None:
    """The supervisor's part. Its next child is the first process of the new PID namespace."""
    if "user" in layers:
        user, group = os.getuid(), os.getgid()
        linux.call("unshare", linux.NEW_USER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    if "network" in layers:
        linux.call("unshare", linux.NEW_NETWORK)
    if "mounts" in layers:
        linux.call("unshare", linux.NEW_PIDS | linux.NEW_IPC)


@dataclass(frozen=True)
class Confinement:
    """The worker's part."""

    layers: frozenset[str]
    readable: Sequence[Path]
    folder: Path  # Empty, and removed by the supervisor.
    cache: Path | None  # This program's own compile cache.
    memory_bytes: int

    def enter(self) -> None:
        scratch = self.folder / "scratch"
        scratch.mkdir()
        writable = [*view.devices(), *filter(None, [self.cache])]
        if "mounts" in self.layers:
            scratch = Path("/tmp")
            self._change_root(writable)
            writable += [Path("/proc"), Path("/dev/shm")]
        else:
            writable.append(Path("/proc/self"))  # CUDA names its threads there.
        self._set_environment(scratch)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _lower_limit(resource.RLIMIT_FSIZE, FILE_BYTES)
        _lower_limit(resource.RLIMIT_DATA, self.memory_bytes)
        linux.drop_capabilities()
        if "landlock" in self.layers:
            linux.landlock([*self.readable, Path("/proc")], [*writable, scratch])
        if "seccomp" in self.layers:
            _filter_system_calls()

    def _change_root(self, writable: Sequence[Path]) -> None:
        """Move into a tmpfs that holds only what is in view. It goes when the namespace does."""
        root = self.folder
        linux.call("unshare", linux.NEW_MOUNTS)
        linux.mount("none", Path("/"), flags=linux.RECURSIVE | linux.PRIVATE)
        linux.mount("tmpfs", root, "tmpfs", options=f"size={SCRATCH_BYTES}")
        for name in ("tmp", "proc", "dev/shm"):
            (root / name).mkdir(parents=True)
        for path in self.readable:
            linux.make_read_only(_bind(path, root))
        for path in writable:
            _bind(path, root)
        for name, target in {"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}.items():
            (root / "dev" / name).symlink_to(f"/proc/self/{target}")
        linux.mount("proc", root / "proc", "proc", linux.NO_SUID_DEV_EXEC)
        for name in ("sys", "sysrq-trigger", "irq", "bus", "driver"):  # Root could change the machine there.
            if (path := root / "proc" / name).exists():
                linux.mount(path, path, flags=linux.BIND | linux.RECURSIVE)
                linux.make_read_only(path)
        os.chroot(root)

    def _set_environment(self, scratch: Path) -> None:
        os.chdir(scratch)
        cache = self.cache or scratch
        os.environ.update(
            HOME=str(scratch),
            TMPDIR=str(scratch),
            XDG_CACHE_HOME=str(scratch),
            USER="candidate",
            TRITON_CACHE_DIR=str(cache / "triton"),
            TORCH_EXTENSIONS_DIR=str(cache / "extensions"),
            TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"),
            MAX_JOBS="2",
        )


def _bind(path: Path, root: Path) -> Path:
    target = root / path.relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        target.mkdir(exist_ok=True)
    else:
        target.touch()
    linux.mount(path, target, flags=linux.BIND | linux.RECURSIVE)
    return target


def _lower_limit(kind: int, value: int) -> None:
    with contextlib.suppress(ValueError):  # It is lower already.
        resource.setrlimit(kind, (value, value))


def _filter_system_calls() -> None:
    import pyseccomp

    rules, refuse = pyseccomp.SyscallFilter(pyseccomp.ALLOW), pyseccomp.ERRNO(errno.EPERM)
    for name in FORBIDDEN_CALLS:
        with contextlib.suppress(OSError):  # An older libseccomp does not know every name.
            rules.add_rule(refuse, name)
    for family in (socket.AF_INET, socket.AF_INET6, socket.AF_PACKET, socket.AF_VSOCK):
        rules.add_rule(refuse, "socket", pyseccomp.Arg(0, pyseccomp.EQ, family))
    rules.load()
