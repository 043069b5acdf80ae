"""From samples to a time with an interval, and from two sets of samples to a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median

from ..protocol import Comparison, Ranking, Verdict


@dataclass(frozen=True)
class Policy:
    """How much to sample, and how much to believe, on one kind of device."""

    fewest: int  # Samples before a clear loser is dropped.
    most: int  # Samples in a screening.
    rounds: int  # Of a comparison, each in new processes, since a process can be lucky in its memory.
    compared: int  # Samples in a comparison, over all rounds.
    confirmed: int  # Samples in a confirmation, over all rounds.
    outliers: float  # The share of samples that may be dropped as outliers.
    margin: float  # A gain this small is what two processes of one program can differ by.
    clock_slack_us: float  # What the judge's clock cannot resolve.


GPU = Policy(8, 60, rounds=2, compared=100, confirmed=300, outliers=0.02, margin=0.003, clock_slack_us=60)
CPU = Policy(3, 4, rounds=3, compared=24, confirmed=30, outliers=0.2, margin=0.05, clock_slack_us=5000)


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float

    @property
    def error(self) -> float:
        """Half the width of the 95% interval."""
        return 1.96 * self.standard_error


def estimate(samples: Sequence[float], policy: Policy) -> Estimate:
    """The mean, as the leaderboard takes it, without rare outliers, in which the CPU was interrupted.

    Slow samples that are more than rare are the kernel's own, and count.
    """
    middle = median(samples)
    far = middle + max(10 * median(abs(sample - middle) for sample in samples), 0.1 * middle)
    outliers = min(sum(sample > far for sample in samples), math.ceil(policy.outliers * len(samples)))
    kept = sorted(samples)[: len(samples) - outliers]
    mean = fmean(kept)
    variance = sum((sample - mean) ** 2 for sample in kept) / max(len(kept) - 1, 1)
    return Estimate(mean, math.sqrt(variance / len(kept)))


def rank(times: Sequence[float], ranking: Ranking) -> float:
    """One score from the times of the ranked cases."""
    return geometric_mean(times) if ranking == "geom" and len(times) > 1 else fmean(times)


def compare(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]], policy: Policy) -> Comparison:
    """Each side is a list of rounds. A winner wins every round, and all of them by more than the noise."""
    mine, rival = (estimate([t for part in side for t in part], policy) for side in (ours, theirs))
    gain = 1 - mine.mean / rival.mean
    error = policy.margin + 3 * math.hypot(mine.standard_error, rival.standard_error) / rival.mean
    gains = [
        1 - estimate(a, policy).mean / estimate(b, policy).mean for a, b in zip(ours, theirs, strict=True)
    ]
    verdict: Verdict = "too_close"
    if gain > error and min(gains) > policy.margin:
        verdict = "faster"
    elif gain < -error and max(gains) < -policy.margin:
        verdict = "slower"
    return Comparison(verdict, rival.mean, gain, error)


def low(samples: Sequence[float]) -> float:
    """The lower quartile: what something takes when nothing gets in its way."""
    return sorted(samples)[len(samples) // 4]
