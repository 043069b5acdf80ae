"""How does throughput grow with workers? On the local pool, and on a Ray cluster of two nodes.

Each job is a real screening by a real judge, sandbox and all, of a CPU kernel that sleeps in every call. So
it waits for most of its time, as a host does for its GPU, and few cores will do. Jobs are kept under way as
a search keeps them, up to the executor's capacity. The clock starts once every worker has done one job.

Ray probes outside addresses, so the script moves into namespaces that have only a loopback, and with whose
end every process in them ends. The tests start their cluster with the same code.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from evolve.evaluator import device, formats
from evolve.evaluator.protocol import Job, Problem, Result, UsageError
from evolve.executors import Executor
from evolve.executors.cluster import on_ray
from evolve.executors.local import Local
from evolve.settings import Settings

from ..helpers import cli

ADDRESS = "127.0.0.1:6379"
TASK_YML = """\
files: [{name: submission.py, source: "@SUBMISSION@"}, {name: reference.py, source: reference.py}]
description: Double a vector.
tests: [{size: 7, seed: 1}]
benchmarks: [{size: 1024, seed: 2}]
"""
REFERENCE = """\
import torch

def generate_input(size, seed):
    return torch.rand(size, generator=torch.Generator().manual_seed(seed))

def ref_kernel(data):
    return data * 2

def check_implementation(data, output):
    return torch.equal(output, data * 2), "not the double"
"""
KERNEL = "import time\n\ndef custom_kernel(data):\n    time.sleep({})\n    return data + data\n"


def write_task(folder: Path) -> Path:
    """One so small that the judge has next to nothing to compute."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"task.yml": TASK_YML, "reference.py": REFERENCE}.items():
        (folder / name).write_text(text)
    return folder


def is_cut_off() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"] and os.getppid() == 1


def cut_off(*command: str) -> list[str]:
    """The command in namespaces of its own. A shell is their first process, since it reaps orphans."""
    unshare = ["unshare", "-npf" + "r" * bool(os.geteuid()), "--mount-proc", "--kill-child"]
    return [*unshare, "sh", "-c", '"$@"; exit $?', "sh", *command]


@contextlib.contextmanager
def ray_home() -> Iterator[None]:
    """Brings the loopback up, and keeps Ray's files in a folder of their own."""
    assert is_cut_off()
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))
    # A short path, since Ray puts sockets below it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        os.environ.update(HOME=home, RAY_TMPDIR=home, RAY_USAGE_STATS_ENABLED="0")
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        os.environ.pop("RAY_ADDRESS", None)
        yield


def start_node(*options: str, head: bool = False, wrapper: Sequence[str] = ()) -> subprocess.Popen[str]:
    role = ["--head", "--include-dashboard=false"] if head else [f"--address={ADDRESS}"]
    ray = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    node = subprocess.Popen(
        [*wrapper, *ray, *role, "--node-ip-address=127.0.0.1", "--object-store-memory=80000000", *options],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    said = ""
    for line in node.stdout or ():
        if "Ray runtime started" in (said := said + line):
            return node
    raise UsageError(f"`ray start` failed:\n{said}")


def screen(executor: Executor, job: Job, count: int) -> list[Result]:
    running: set[Future[Result]] = set()
    results: list[Result] = []
    while len(results) < count:
        while len(running) < executor.capacity and len(running) + len(results) < count:
            running.add(executor.submit(job))
        done, running = wait(running, return_when=FIRST_COMPLETED)
        results += [future.result() for future in done]
    if failed := [result for result in results if result.status != "ok"]:
        raise UsageError(f"A job is {failed[0].status}: {failed[0].reason}")
    return results


def measure(executor: Executor, workers: int, job: Job, each: int) -> tuple[float, int]:
    """Jobs a minute, and how many workers did them."""
    deadline = time.monotonic() + 300
    while executor.capacity < workers:
        if time.monotonic() > deadline:
            raise UsageError(f"Only {executor.capacity} of {workers} workers started. Ask for fewer.")
        time.sleep(0.2)
    screen(executor, job, workers)
    started = time.monotonic()
    results = screen(executor, job, each * workers)
    rate = 60 * len(results) / (time.monotonic() - started)
    return rate, len({result.machine.uuid for result in results if result.machine})


def start(name: str, problem: Problem, workers: int) -> contextlib.AbstractContextManager[Executor]:
    if name == "ray":
        return on_ray(problem, "cpu", Settings(ray=ADDRESS, workers=workers))
    return Local(problem, device.select("cpu", workers + 1)[1:])  # Other runs take turns with the first.


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("executor", nargs="?", choices=("local", "ray"), help="default: both")
    parser.add_argument("--workers", type=cli.count, default=8)
    parser.add_argument("--jobs", type=cli.count, default=3, help="for each worker")
    parser.add_argument("--sleep", type=float, default=2.0, metavar="SECONDS", help="in each call")
    given = parser.parse_args()
    if not is_cut_off():
        command = cut_off(sys.executable, "-m", "benchmarks.system.workers", *sys.argv[1:])
        os.execvp(command[0], command)
    table = cli.Tables(f"{len(os.sched_getaffinity(0))} cores", given.json)
    table.table("Jobs that wait", "Executor", "Workers", "Used", "Jobs", "Jobs a minute", "Against one")
    with ray_home():
        problem, job = formats.find(str(write_task(Path.home() / "double"))), Job(KERNEL.format(given.sleep))
        for name in [given.executor] if given.executor else ["local", "ray"]:
            if name == "ray":
                start_node(f"--num-cpus={given.workers // 2}", head=True)
                start_node(f"--num-cpus={given.workers - given.workers // 2}")
            rates = []
            for workers in (1, given.workers):
                with start(name, problem, workers) as executor:
                    rate, used = measure(executor, workers, job, given.jobs)
                rates.append(rate)
                table.row(name, workers, used, workers * given.jobs, rate, rate / rates[0])


if __name__ == "__main__":
    cli.run(main)
