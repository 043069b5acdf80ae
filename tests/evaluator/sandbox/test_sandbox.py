"""What a candidate can reach, tried on files, servers and processes that these tests set up."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from driving import ROOT

NOBODY = 65534
USERS = {"root": 0, "user": os.getuid() or NOBODY}
# Each protection has two layers behind it, and must hold with either one.
LAYERS_OFF = ["", "network,landlock", "user,network,mounts", "seccomp"]
# The supervisor enforces the limits from outside, where only a PID namespace changes what it sees.
with_and_without_namespaces = pytest.mark.parametrize(
    "box", [("user", ""), ("user", "user,network,mounts")], indirect=True, ids=" without ".join
)


class Box:
    """A fork server for one user, with a folder of things that this user could reach but for the sandbox."""

    def __init__(self, user, off, folder):
        self.user, self.folder = user, folder
        for name in ("home/key", "system/runs/archive", "system/library", "cache/ours/a", "cache/theirs/a"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("as it was")
        (folder / "tmp").mkdir()
        for path in (folder, *folder.rglob("*")):
            os.chown(path, user, -1)
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("confine.py"), str(user), folder],
            env={"PATH": os.defpath, "PYTHONPATH": ROOT, "TMPDIR": folder / "tmp", "EVOLVE_SANDBOX_OFF": off},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.missing = json.loads(self.process.stdout.readline())

    def start(self, code, patience=20):
        print(
            json.dumps({"code": code, "cache": "ours", "patience": patience}),
            file=self.process.stdin,
            flush=True,
        )

    def run(self, code, patience=20):
        self.start(code, patience)
        return json.loads(self.process.stdout.readline())

    def allows(self, code):
        imports = "import os, socket, mmap\nfrom pathlib import Path"
        report = self.run(f"{imports}\ntry: {code}\nexcept OSError: print('refused')\nelse: print('allowed')")
        assert report["output"] in ("allowed\n", "refused\n"), report
        return report["output"] == "allowed\n"

    def needs(self, words):
        if gap := next((gap for gap in self.missing if words in gap), None):
            pytest.skip(gap)


@contextlib.contextmanager
def opened(user, off):
    if os.getuid() not in (0, USERS[user]):
        pytest.skip("needs root")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own are closed to other users.
        box = Box(USERS[user], off, Path(folder))
        with box.process:
            yield box


@pytest.fixture(scope="module", params=[(u, off) for u in USERS for off in LAYERS_OFF], ids=" without ".join)
def box(request):
    with opened(*request.param) as box:
        yield box


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()


def connect(address):
    return f"socket.socket().connect({address})"


def sleepers(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_no_network(box, server):
    box.needs("use the network")
    assert not box.allows(connect(server))


@pytest.mark.parametrize("name", ["home/key", "system/runs/archive", "cache/theirs/a"])
def test_no_view_of_home_the_run_folder_or_another_cache(box, name):
    box.needs("your files")
    assert not box.allows(f"Path('{box.folder / name}').read_text()")
    assert box.allows(f"Path('{box.folder}/system/library').read_text()")


def test_no_writes_outside(box):
    box.needs("your files")
    paths = [box.folder / n for n in ("home/key", "system/library", "system/runs/archive", "cache/theirs/a")]
    deeds = ["write_text('x')", "unlink()", "rename('moved')", "with_name('new').touch()"]
    attempts = [f"with suppress(OSError): Path('{path}').{deed}" for path in paths for deed in deeds]
    report = box.run("\n".join(["from contextlib import suppress", "from pathlib import Path", *attempts]))
    assert (report["status"], report["output"]) == (0, "")
    for path in paths:
        assert path.read_text() == "as it was" and not path.with_name("new").exists()


def test_its_cache_is_kept_and_its_scratch_is_not(box):
    assert box.allows(f"Path('note').touch(); Path('{box.folder}/cache/ours/built').touch()")
    assert (box.folder / "cache/ours/built").exists()
    assert not box.allows("Path('note').stat()")
    assert not list((box.folder / "tmp").iterdir())


def test_no_reach_to_other_processes_or_their_sockets(box):
    box.needs("see other processes")
    with (
        socket.socket(socket.AF_UNIX) as listener,
        subprocess.Popen(["cat"], stdin=-1, user=box.user) as other,
    ):
        listener.bind(path := f"{box.folder}/home/{secrets.token_hex(4)}")
        listener.listen()
        os.chown(path, box.user, -1)
        assert not box.allows(f"socket.socket(socket.AF_UNIX).connect('{path}')")
        assert not box.allows(f"os.kill({other.pid}, 0)")
        assert not box.allows(f"Path('/proc/{other.pid}/environ').read_bytes()")


def test_one_allocation_is_capped(box):
    assert box.allows("mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)")
    assert not box.allows("mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)")


@with_and_without_namespaces
def test_shared_memory_is_capped_too(box):
    report = box.run(
        "import mmap, time\nm = mmap.mmap(-1, 300 << 20, mmap.MAP_SHARED | mmap.MAP_POPULATE)\ntime.sleep(60)"
    )
    assert report["limit"] == "ran out of memory: the limit is 0.2 GiB"


def test_file_size_is_capped(box):
    assert box.allows("open('sparse', 'w').truncate(1 << 20)")
    assert not box.allows("open('sparse', 'w').truncate(2 << 30)")


@with_and_without_namespaces
def test_output_is_capped(box):
    report = box.run("while True: print('x' * 9999)")
    assert "printed more than" in report["limit"] and len(report["output"]) <= 8192


@with_and_without_namespaces
def test_processes_are_capped(box):
    mark = f"60.{secrets.randbelow(10**9)}"
    report = box.run(
        f"import subprocess\n[subprocess.Popen(['sleep', '{mark}']) for _ in range(70)][0].wait()"
    )
    assert "more than 64 processes" in report["limit"] and not sleepers(mark)


def daemon(mark):
    start = f"subprocess.run(['sh', '-c', 'sleep {mark} &'], start_new_session=True, check=True)"
    return f"import subprocess, time\n{start}\nprint('started', flush=True)\n"


@pytest.mark.parametrize(("then", "patience", "status"), [("", 20, 0), ("time.sleep(60)", 1, None)])
def test_nothing_outlives_it(box, then, patience, status):
    mark = f"60.{secrets.randbelow(10**9)}"
    report = box.run(daemon(mark) + then, patience)
    assert (report["output"], report["status"]) == ("started\n", status)
    assert not sleepers(mark)


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize("off", ["", "user,network,mounts"])
def test_nothing_outlives_a_killed_judge(user, off):
    mark = f"60.{secrets.randbelow(10**9)}"
    with opened(user, off) as box:
        box.start(daemon(mark) + "time.sleep(60)")
        wait_until(lambda: sleepers(mark))
        box.process.kill()
        wait_until(lambda: not sleepers(mark) and not list((box.folder / "tmp").iterdir()))


@pytest.mark.parametrize("user", USERS)
def test_a_protection_that_is_missing_is_named(user, server):
    """This also shows that the attempts above succeed where nothing stops them."""
    with opened(user, "user,network,mounts,landlock,seccomp") as box:
        assert box.allows(connect(server))
        assert box.allows(f"Path('{box.folder}/home/key').write_text('x')")
        assert box.allows(f"Path('{box.folder}/system/runs/archive').read_text()")
        assert not box.allows("open('sparse', 'w').truncate(2 << 30)")
    for words in ("use the network", "your files", "see other processes", "no Landlock", "no seccomp"):
        assert any(words in gap for gap in box.missing)
