"""Does a long run leak, or drift? A real `evolve run` on vectorsum, with faulty programs mixed in throughout.

A scripted endpoint replies with a cycle of programs: correct ones, copies of the baseline, and ones that
crash or hang. Several times it holds back its replies until the judge is idle, and then the GPU's memory, the
processes and their open files are counted. A leak shows as higher counts at the late idle points than at the
early ones. The copies of the baseline are timed by the run's own judge, and the median of the first fifth of
them is compared with that of the last fifth.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from statistics import median

from evolve.evaluator import device
from evolve.evaluator.protocol import UsageError
from evolve.search.archive import Archive
from evolve.storage import reading, store
from tests.endpoint import Endpoint

from ..helpers import cli, footprint, programs, scripted
from ..helpers.footprint import Footprint

FAULTY = programs.ROOT / "tests" / "corpus" / "faulty"
ABORT = "import os\n\n\ndef custom_kernel(data):\n    os.abort()\n"
BASELINE, RIGHT = "the baseline", "a right kernel"
RESTS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.88)  # Shares of the run's length.
REST_SECONDS, GRACE_SECONDS = 25, 45
MEASURES = "GPU memory, MiB", "Processes", "Open files", "Host memory, MiB"


def script(card: device.Card) -> Iterator[tuple[str, str, str]]:
    """For ever: a kind of program, the status that it deserves, and its text."""
    faults = {"segmentation_fault": "crashed", "endless_loop": "timeout", "abort": "crashed"}
    faults |= {} if card == device.CPU else {"endless_kernel": "timeout", "illegal_access": "crashed"}
    seeds = ["cpu_c"] if card == device.CPU else ["triton_atomic", "cuda_atomic"]
    grids = [itertools.cycle(programs.grid(programs.seed(name))) for name in seeds]
    for name, status in itertools.cycle(faults.items()):
        yield BASELINE, "ok", programs.TORCH_SUM
        # Slower than the baseline, whose copies then get a contender's full count of samples.
        yield from ((RIGHT, "ok", programs.with_passes(next(grid), 2)) for grid in grids)
        yield (
            name.replace("_", " "),
            status,
            ABORT if name == "abort" else (FAULTY / f"{name}.py").read_text(),
        )


class Replies:
    def __init__(self, card: device.Card) -> None:
        self.flowing, self._lock, self._script = threading.Event(), threading.Lock(), enumerate(script(card))
        self.deserved: dict[str, str] = {}
        self.flowing.set()

    def __call__(self, prompt: str) -> str:
        self.flowing.wait()
        with self._lock:
            serial, (kind, status, source) = next(self._script)
            self.deserved[kind] = status
        source = re.sub(r"(?m)^# EVOLVE-BLOCK-.*\n", "", source)
        return f"Scripted.\n\n```python\n{source}\nKIND, SERIAL = {kind!r}, {serial}\n```\n"


def start(card: device.Card, url: str, folder: Path, seconds: int, timeout: int) -> subprocess.Popen[bytes]:
    (seed := folder / "seed.py").write_text(programs.TORCH_SUM)
    options = {
        "task": "vectorsum",
        "gpu": card.short_name,
        "seed-file": seed,
        "runs-dir": folder,
        "name": "run",
    }
    options |= {"proposers": "llm", "base-url": url, "max-tokens-total": 10**9, "concurrency": 4}
    options |= {"budget": seconds, "timeout": timeout}
    command = [sys.executable, "-m", "evolve", "run", *(f"--{key}={value}" for key, value in options.items())]
    with (folder / "output").open("w") as log:
        return subprocess.Popen(command, cwd=programs.ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Archive]:
    if not (folder / "run" / store.FILE).exists():
        raise UsageError(f"The run did not start:\n{(folder / 'output').read_text()[-1500:]}")
    with contextlib.closing(store.Store(folder / "run")) as kept:
        yield Archive(kept)


def rest(driver: subprocess.Popen[bytes], folder: Path, card: device.Card) -> tuple[int, Footprint] | None:
    """The candidates so far and the footprint, once the queue is empty and the judge is still."""
    deadline = time.monotonic() + REST_SECONDS
    with opened(folder) as archive:
        while driver.poll() is None and time.monotonic() < deadline:
            drained = not archive.queue(1)
            if (
                footprint.at_rest(0.7 if drained else 0.2, but=driver.pid)
                and drained
                and not archive.queue(1)
            ):
                measured = footprint.measure(card)
                return (sum(archive.counts().values()), measured) if driver.poll() is None else None
    return None


def soak(table: cli.Tables, card: device.Card, folder: Path, seconds: int, timeout: int) -> dict[str, str]:
    """Returns the status that each kind of program deserves."""
    table.table("What the run holds", "When", "Seconds", "Candidates", *MEASURES)
    table.row("Before", 0, 0, *astuple(before := footprint.measure(card)))
    replies, rests, children, started = Replies(card), [], [], time.monotonic()
    with Endpoint(replies) as endpoint, contextlib.ExitStack() as stack:
        driver = start(card, endpoint.url, folder, seconds, timeout)
        stack.callback(stop, driver)
        for share in RESTS:
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(max(seconds / 15, started + share * seconds - time.monotonic()))
            replies.flowing.clear()
            if found := rest(driver, folder, card):
                rests.append(found[1])
                children.append({each.pid for each in footprint.descendants()})
                table.row("Idle", round(time.monotonic() - started), found[0], *astuple(found[1]))
            elif driver.poll() is None:
                measured = astuple(footprint.measure(card))
                table.row("Not idle, so not counted", round(time.monotonic() - started), None, *measured)
            replies.flowing.set()
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(max(0, started + seconds + GRACE_SECONDS - time.monotonic()))
    after, ended = aftermath(card, before), round(time.monotonic() - started)
    table.row("After", ended, None, *astuple(after))
    same = "The same processes served" if len(set(map(frozenset, children))) == 1 else "The processes changed"
    table.note(
        f"{growth(rests)} {same} over {len(rests)} pauses. The run's exit status was {driver.returncode}."
    )
    left = "; ".join(map(str, footprint.descendants())) or "no process"
    table.note(f"Left behind: {left}, and {(after.gpu_mib or 0) - (before.gpu_mib or 0)} MiB on the GPU.")
    if driver.returncode or len(rests) < 2:
        table.note((folder / "output").read_text()[-1500:])
    return replies.deserved


def stop(driver: subprocess.Popen[bytes]) -> None:
    driver.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        driver.wait(10)
    driver.kill()
    driver.wait()


def aftermath(card: device.Card, before: Footprint) -> Footprint:
    """Keepers clear up once the judge is gone, which takes a moment."""
    deadline = time.monotonic() + 3
    while (after := footprint.measure(card)) != before and time.monotonic() < deadline:
        time.sleep(0.1)
    return after


def growth(rests: list[Footprint]) -> str:
    if len(rests) < 2:
        return "The judge was idle too rarely to show a leak."
    said, half = [], len(rests) // 2
    for name, counts in zip(MEASURES, zip(*map(astuple, rests), strict=True), strict=True):
        said.append(
            f"{name}: " + ("unknown" if None in counts else f"{max(counts[half:]) - max(counts[:half]):+}")
        )
    return f"Growth from the early pauses to the late ones. {'; '.join(said)}."


def drift(times: list[float]) -> str:
    if len(times) < 2:
        return "Too few copies of the baseline were timed to tell drift."
    count = max(1, len(times) // 5)
    first, last = median(times[:count]), median(times[-count:])
    verdict = "within" if abs(last / first - 1) <= 0.01 else "not within"
    return (
        f"The baseline took {first:.2f} µs at the start and {last:.2f} µs at the end, as medians of {count} "
        f"copies: {last / first - 1:+.2%}, which is {verdict} 1%."
    )


def verdicts(table: cli.Tables, archive: Archive, deserved: dict[str, str]) -> None:
    statuses: dict[str, Counter[str]] = defaultdict(Counter)
    surprises, times = {}, []
    for evaluation in (each for each in reading.evaluations(archive.store) if each.mode == "screen"):
        source, result = archive.source(archive.candidate(evaluation.candidate)), evaluation.result
        kind = found[1] if (found := re.search(r"KIND, SERIAL = '(.*)'", source)) else BASELINE
        statuses[kind][result.status] += 1
        if result.status != deserved.get(kind):
            surprises[kind] = result.reason
        elif kind == BASELINE and result.time_us:
            times.append(result.time_us)
    table.table("Verdicts", "Program", "Deserves", "Got", "The last reason for another")
    for kind, counts in statuses.items():
        got = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        table.row(kind, deserved.get(kind), got, surprises.get(kind), us=times if kind == BASELINE else [])
    table.note(drift(times))


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--seconds", type=cli.count, default=300, help="the run's budget")
    parser.add_argument("--timeout", type=cli.count, default=4, help="for each candidate")
    given = parser.parse_args()
    table = cli.Tables((card := device.find(given.gpu)).name, given.json)
    footprint.adopt_orphans()
    with scripted.scratch() as folder:
        deserved = soak(table, card, folder, given.seconds, given.timeout)
        with opened(folder) as archive:
            verdicts(table, archive, deserved)


if __name__ == "__main__":
    cli.run(main)
