"""What it costs to stop the tuner after so many settings with no gain. Needs no GPU.

It replays the H100 times that `record_knobs` recorded, as `tuner_replay` does, with ten results pending.
A gain is a time that beats the best by the GPU's margin. Each stop is set beside the same search, carried
on for as many evaluations as the default budget allows.
"""

import itertools
import json
import math
from statistics import fmean

from evolve.evaluator.judge import stats
from evolve.search.stopping import STALE_PROPOSALS

from ..helpers import cli
from .tuner_replay import RECORDING, Grid, tuned

WHOLE_BUDGET, IN_FLIGHT = 550, 10  # An H100 evaluates 220 vectorsum candidates in two minutes.
CLOSE = 0.005


def stop(times: list[float], patience: float) -> tuple[int, float]:
    """The evaluations made, and the leader's time."""
    leader, gained_at = math.inf, 0
    for count, time_us in enumerate(times, 1):
        if time_us < leader * (1 - stats.GPU.margin):
            leader, gained_at = time_us, count
        if count - gained_at >= patience:
            return count, leader
    return len(times), leader


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--searches", type=cli.count, default=20, help="random seeds for the tuner")
    options, recording = parser.parse_args(), json.loads(RECORDING.read_text())
    grids = [Grid.read(name, entry) for name, entry in recording["seeds"].items()]
    searches = [
        [time_us or math.inf for time_us in itertools.islice(tuned(grids, seed, IN_FLIGHT), WHOLE_BUDGET)]
        for seed in range(options.searches)
    ]
    table = cli.Tables(f"recorded on the {recording['card']}", options.json)
    columns = "Settings with no gain", "Mean evaluations", "Mean loss, %", "Worst loss, %", "Within 0.5%"
    table.table(f"Against a search of {WHOLE_BUDGET} evaluations", *columns)
    for patience in sorted({25, 50, 75, 100, 150, STALE_PROPOSALS}):
        stops = [stop(times, patience) for times in searches]
        losses = [
            ours / stop(times, math.inf)[1] - 1 for (_, ours), times in zip(stops, searches, strict=True)
        ]
        close = f"{sum(loss <= CLOSE for loss in losses)} of {len(losses)}"
        table.row(patience, fmean(count for count, _ in stops), 100 * fmean(losses), 100 * max(losses), close)


if __name__ == "__main__":
    cli.run(main)
