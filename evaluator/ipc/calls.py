"""What the judge and a worker agree on about one call of a kernel."""

from typing import Literal

Style = Literal[
    "plain",  # Not timed. The output is read when the device is idle.
    "timed",  # The leaderboard's sequence. The output is read as the timer stops.
    "late",  # The previous input stays in place until the timer starts, which exposes work that starts early.
]
FLUSH_BYTES = 256 << 20  # Written before a timed call, to flush L2.
MAX_INDUCTOR_CHARACTERS = 12_000
