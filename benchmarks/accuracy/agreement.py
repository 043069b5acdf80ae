"""Does our time agree with the official harness's? Ten vectorsum kernels, from the fastest to the reference.

Ours is the `time_us` that `evolve check` reports. The harness's is the median of its runs' means (see
`helpers/harness.py`). The two agree if they are within 1%, or if ours is within the harness's own spread:
from its lowest mean to its highest, each widened by two standard errors. The two rankings are compared too.
"""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from evolve.evaluator import device
from evolve.evaluator.client import Evaluator
from evolve.evaluator.protocol import Job, Result, UsageError

from ..helpers import cli, harness
from ..helpers.harness_runs import Score
from ..helpers.programs import TORCH_SUM, fast_seed, seed, with_host_wait, with_passes

AT_ONCE = 3  # Jobs. They compile in parallel, and are timed one at a time.


def kernels(card: device.Card) -> dict[str, str]:
    """Meant to lie 5% or more apart on an H100, so that their order is not a matter of chance."""
    fast = fast_seed(card)
    return {
        "A tuned seed": fast,
        "CUDA, atomics": seed("cuda_atomic"),
        "torch.sum": TORCH_SUM,
        "The tuned seed, 1.3 passes": with_passes(fast, 1.3),
        "Triton, atomics, 1.6 passes": with_passes(seed("triton_atomic"), 1.6),
        "The tuned seed, after 140 µs of CPU work": with_host_wait(fast, 140_000),
        "CUDA, two stages, 3 passes": with_passes(seed("cuda_two_stage"), 3),
        "Triton, persistent, 3.7 passes": with_passes(seed("triton_persistent"), 3.7),
        "torch.sum, 4.5 passes": with_passes(TORCH_SUM, 4.5),
        "The fp64 reference": TORCH_SUM.replace("torch.sum(data[0])", "data[0].double().sum().float()"),
    }


def verdict(ours: Result, theirs: Score) -> str:
    if not ours.time_us:
        return f"no: ours is {ours.status}: {ours.reason}"
    if not theirs.us:
        return f"no: the harness {theirs.check}"
    if abs(ours.time_us / theirs.us - 1) <= 0.01:
        return "within 1%"
    low, high = theirs.interval
    return "within its spread" if low <= ours.time_us <= high else "no"


def order(times: dict[str, tuple[float, float]]) -> str:
    ours, theirs = (sorted(times, key=lambda label: times[label][side]) for side in (0, 1))
    moved = [label for label, other in zip(ours, theirs, strict=True) if label != other]
    return f"The order of the {len(times)} timed " + (
        f"differs: {'; '.join(moved)}." if moved else "is the same."
    )


def main() -> None:
    given = harness.options(__doc__).parse_args()
    card = device.find(given.gpu)
    if card == device.CPU:
        raise UsageError("The official harness needs a GPU. Run this on a machine with one.")
    sources, times = kernels(card), {}
    with harness.Harness(given.reference_kernels, card, given.cache) as official:
        table = cli.Tables(card.name, given.json)
        with contextlib.closing(Evaluator("vectorsum", card)) as judge, ThreadPoolExecutor(AT_ONCE) as pool:
            results = list(pool.map(judge.evaluate, [Job(source, "compare") for source in sources.values()]))
        title = f"Our time against the official harness's, median of {given.repeats} runs"
        table.table(title, "Kernel", "Ours µs", "Harness µs", "Range", "Difference %", "Agrees")
        scores = official.scores(list(sources.values()), given.repeats)
        for label, ours, theirs in zip(sources, results, scores, strict=True):
            difference = None
            if ours.time_us and theirs.us:
                times[label] = ours.time_us, theirs.us
                difference = f"{100 * (ours.time_us / theirs.us - 1):+.2f}"
            cells = label, ours.time_us, theirs.us, theirs.range, difference, verdict(ours, theirs)
            table.row(*cells, ours=asdict(ours), harness=asdict(theirs))
        table.note(order(times))


if __name__ == "__main__":
    cli.run(main)
