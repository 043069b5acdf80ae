"""Timing on a CPU that other processes are using.

There a parallel baseline waits for milliseconds for a thread that has no core, and any serial program would
seem to gain on it. So the baseline is also timed on one thread, and the faster of the two counts.
"""

import os

import psutil

LOOK_SECONDS = 0.05
BUSY_PERCENT = 50  # Of one core.
MOST_ROUNDS = 8  # Against a rival, while its rounds disagree. Luck alone wins them all one time in 256.
ONE_THREAD = "\nimport torch\n\ntorch.set_num_threads(1)\n"  # This follows the source of a baseline.
WARNING = "other processes were using the CPU, so times are noisy, and parallel code is at a disadvantage"


def found() -> bool:
    """Call it with the lock held exclusively, so that the judge's own workers are stopped."""
    ours, loads = os.sched_getaffinity(0), psutil.cpu_percent(LOOK_SECONDS, percpu=True)
    return any(load > BUSY_PERCENT for core, load in enumerate(loads) if core in ours)
