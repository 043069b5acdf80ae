"""How long the leaderboard's rules take on awkward texts, and whether that grows faster than the text.

`--kernelguard` adds the whole check at the largest size that reaches kernelguard, which is stopped at 30 s.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from evolve.evaluator import rules

from ..helpers import cli

LARGEST = 2_000_000
REPEATED = {
    "Spaces": " ",
    "Blank lines": "\n",
    "Empty comments": "#\n",
    "Directives": "#!POPCORN gpu L4\n",
    "One word": "cache",
    "Assignments": "x = 1\n",
}


def text(piece: str, size: int) -> str:
    return piece * (size // len(piece))


def cpu_seconds(work: Callable[[str], object], source: str) -> float:
    """The least of three tries."""
    times = []
    for _ in range(3):
        started = time.process_time()
        work(source)
        times.append(time.process_time() - started)
    return min(times)


def add_header(source: str) -> str:
    return rules.with_header(source, "vectorsum_v2", "h100")


def scan(source: str) -> None:
    """All of the check before kernelguard, which a refusal on the last line leaves out."""
    assert rules.violation(source + "\n# stream")


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--kernelguard", action="store_true", help="time the whole check too: 3 minutes")
    arguments = parser.parse_args()
    table, allowed = cli.Tables("CPU", arguments.json), rules.MAX_BYTES - 100
    table.table("CPU time", "Text", "Step", "Bytes", "Seconds", "Times that of a quarter of the text")
    for name, piece in REPEATED.items():
        for step, work, size in (("Header", add_header, LARGEST), ("Scan", scan, allowed)):
            whole, quarter = (cpu_seconds(work, text(piece, size // parts)) for parts in (1, 4))
            table.row(name, step, size, whole, whole / quarter)
    if arguments.kernelguard:
        table.table("The whole check", "Text", "Wall seconds", "Refusal")
        for name, piece in REPEATED.items():
            started = time.monotonic()
            refusal = rules.violation(text(piece, allowed))
            table.row(name, time.monotonic() - started, refusal)


if __name__ == "__main__":
    cli.run(main)
