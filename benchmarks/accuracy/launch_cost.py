"""Does the score of a vectorsum export depend on the host? Times it by evolve, and by the official harness.

Copies of the export wait on the CPU before they launch, as it would on a slower host. They show how much of
a launch the L2 flush hides. `helpers/harness.py` gives the harness's method.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from evolve.evaluator import device
from evolve.evaluator.client import Evaluator
from evolve.evaluator.protocol import Job, UsageError
from evolve.programs import program

from ..helpers import cli, harness
from ..helpers.programs import TORCH_SUM, with_host_wait


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="the export, then any others")
    parser.add_argument("--waits", nargs="*", type=cli.count, default=[20, 40], metavar="US")
    given = parser.parse_args()
    if (card := device.find(given.gpu)) == device.CPU:
        raise UsageError("The official harness needs a GPU. Run this on a machine with one.")
    sources = {path.name: program.read(path, "submission") for path in given.files}
    export = next(iter(sources.values()))
    sources |= {f"The first, after {us} µs": with_host_wait(export, 1000 * us) for us in given.waits}
    sources = {"torch.sum": TORCH_SUM} | sources

    with contextlib.closing(Evaluator("vectorsum", card)) as judge, ThreadPoolExecutor() as pool:
        results = list(pool.map(judge.evaluate, [Job(source, "compare") for source in sources.values()]))
    table = cli.Tables(card.name, given.json)
    columns = "CPU time", "By evolve", "Speed-up", "By the harness", "Range", "Its speed-up", "Check"
    table.table(f"µs; the harness's are medians of {given.repeats} runs", "Program", *columns)
    with harness.Harness(given.reference_kernels, card, given.cache) as official:
        baseline_us = None
        scores = official.scores(list(sources.values()), given.repeats, [export])
        for label, ours, theirs in zip(sources, results, scores, strict=True):
            baseline_us = baseline_us or theirs.us
            speedup = baseline_us and theirs.us and baseline_us / theirs.us
            cells = ours.host_us, ours.time_us, ours.speedup, theirs.us, theirs.range, speedup, theirs.check
            table.row(label, *cells, ours=asdict(ours), harness=asdict(theirs))
    table.note(f"The L2 flush takes {judge.machine.hidden_us:.0f} µs on {card.uuid}.")


if __name__ == "__main__":
    cli.run(main)
