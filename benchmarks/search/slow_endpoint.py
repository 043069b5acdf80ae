"""Does a slow model hold the search up?

Times the whole of `evolve run` on the CPU target, with a scripted endpoint that answers at once and with one
that takes its time, in turn. How many programs earn a confirmation is chance, so the ratio is also given
with the confirmations' time taken out of both sides.
"""

from __future__ import annotations

import os
from statistics import median

from ..helpers import cli, scripted


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--proposals", type=cli.count, default=40)
    parser.add_argument("--reply-seconds", type=cli.count, default=2)
    parser.add_argument("--rounds", type=cli.count, default=3)
    given = parser.parse_args()
    table = cli.Tables("CPU", given.json)
    table.table(
        f"{given.proposals} proposals",
        "Seconds a reply",
        "Seconds",
        "Confirmations",
        "Seconds without",
        "Load",
    )
    whole: dict[int, list[float]] = {0: [], given.reply_seconds: []}
    without: dict[int, list[float]] = {0: [], given.reply_seconds: []}
    for number in range(given.rounds):
        for delay in sorted(whole, reverse=number % 2 == 1):
            seconds, evaluations = scripted.search(given.proposals, delay)
            confirmations = [each.result.seconds for each in evaluations if each.mode == "confirm"]
            whole[delay].append(seconds)
            without[delay].append(seconds - sum(confirmations))
            table.row(delay, seconds, len(confirmations), without[delay][-1], os.getloadavg()[0])
    ratios = [median(times[given.reply_seconds]) / median(times[0]) for times in (whole, without)]
    table.note(
        f"Slow over instant, by the medians: {ratios[0]:.2f}x; without confirmations, {ratios[1]:.2f}x."
    )


if __name__ == "__main__":
    cli.run(main)
