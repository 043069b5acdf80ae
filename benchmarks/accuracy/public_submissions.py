"""Each public vectorsum submission, unchanged, through `evolve check` and as a seed of one run.

The first checks run at once, with an empty compile cache and the default timeout. Then, alongside the run,
each submission that builds an extension is checked again. Its wall time shows whether the build was cached.
"""

from __future__ import annotations

import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from evolve.evaluator import device
from evolve.evaluator.sandbox import builds
from evolve.programs import program

from ..helpers import cli, programs
from ..helpers.commands import Evolve

RUN_SECONDS = 600


def check(table: cli.Tables, pool: ThreadPoolExecutor, evolve: Evolve, paths: list[Path], how: str) -> None:
    checks = {pool.submit(evolve.check, path): path for path in paths}
    for done in as_completed(checks):
        verdict, seconds = done.result()
        table.row(
            checks[done].stem, how, verdict["status"], verdict.get("time_us"), seconds, verdict["reason"]
        )


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--peers", type=Path, required=True, metavar="PATH", help="holds vectorsum_*.py")
    parser.add_argument("--gpu", default="auto")
    given = parser.parse_args()
    card = device.find(given.gpu)
    sources = {path: program.read(path, "peer") for path in programs.peer_files(given.peers)}
    table = cli.Tables(card.name, given.json)
    table.table("Public submissions, unchanged", "Submission", "Through", "Status", "µs", "Wall s", "Reason")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(sources) + 1) as pool:
        evolve = Evolve(given.gpu, Path(folder))
        check(table, pool, evolve, list(sources), "check")
        running = pool.submit(evolve.run, list(sources.values()), RUN_SECONDS)
        built = [path for path, source in sources.items() if builds.builds_extension(source)]
        check(table, pool, evolve, built, "check, again")
        run = running.result()
    for path, seed in zip(sources, run.shown["candidates"], strict=True):
        table.row(path.stem, "run", seed["status"], seed["time_us"], None, seed["reason"])
    table.note(f"The run took {run.seconds:.0f} s: {run.statuses}.")


if __name__ == "__main__":
    cli.run(main)
