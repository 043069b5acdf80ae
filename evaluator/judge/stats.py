"""From samples to a time with an interval, and from two sets of samples to a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median, stdev

from ..protocol import Comparison, Ranking, Result, Speed

Rounds = Sequence[Sequence[float]]  # One program's samples, by process.

# The 97.5th percentile of Student's t, by degrees of freedom. Between two entries, the larger value is used.
STUDENT_T = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 7: 2.37, 10: 2.23, 15: 2.14, 25: 2.06, 50: 2.01}
CAUTION = 1.5  # A run makes many comparisons, so a verdict needs this many times the 95% interval.
SAME_LOAD = 1.1  # The most by which two timings of the baseline are put down to chance.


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
    count: int  # Of the samples that were kept.

    @property
    def error(self) -> float:
        """Half the width of the 95% interval, if the samples are independent."""
        return _student_t(self.count) * self.standard_error


def _student_t(count: int) -> float:
    return STUDENT_T[max(freedom for freedom in STUDENT_T if freedom < max(count, 2))]


def estimate(samples: Sequence[float], policy: Policy) -> Estimate:
    """The mean, as the leaderboard takes it, without rare outliers, in which the CPU was interrupted.

    Slow samples that are more than rare are the kernel's own, and count. An outlier still widens the
    interval, as if it lay at the limit, since among few samples it may be ordinary noise.
    """
    middle = median(samples)
    far = middle + max(10 * median(abs(sample - middle) for sample in samples), 0.1 * middle)
    outliers = min(sum(sample > far for sample in samples), math.ceil(policy.outliers * len(samples)))
    kept = sorted(samples)[: len(samples) - outliers]
    mean = fmean(kept)
    variance = sum((sample - mean) ** 2 for sample in kept + [far] * outliers) / max(len(kept) - 1, 1)
    return Estimate(mean, math.sqrt(variance / len(kept)), len(kept))


def interval(rounds: Rounds, policy: Policy) -> float:
    """Half the width of the 95% interval of a program's time, from the samples of each of its processes.

    The samples of one process share its luck, so more of them do not average that out. The luck is taken to
    be at least what the policy's margin allows for, and several processes show whether it is more.
    """
    pooled = estimate(_pooled(rounds), policy)
    luck = policy.margin * pooled.mean / math.sqrt(2 * len(rounds))
    means = [estimate(part, policy).mean for part in rounds]
    between = _student_t(len(means)) * stdev(means) / math.sqrt(len(means)) if len(means) > 1 else 0.0
    return max(math.hypot(pooled.error, luck), between)


def rank(times: Sequence[float], ranking: Ranking) -> float:
    """One score from the times of the ranked cases."""
    return geometric_mean(times) if ranking == "geom" and len(times) > 1 else fmean(times)


def compare(ours: Rounds, theirs: Rounds, policy: Policy) -> Comparison:
    """Each side is a list of rounds. A winner wins every round, and all of them by more than the noise.

    It also wins by the lower quartiles, so that the other side's stalls alone do not make a winner.
    """
    mine, rival = (estimate(_pooled(side), policy) for side in (ours, theirs))
    gain = 1 - mine.mean / rival.mean
    error = policy.margin + CAUTION * math.hypot(mine.error, rival.error) / rival.mean
    gains = [
        1 - estimate(a, policy).mean / estimate(b, policy).mean for a, b in zip(ours, theirs, strict=True)
    ]
    undisturbed_gain = _undisturbed_gain(ours, theirs)
    verdict: Speed = "too_close"
    if gain > error and min(*gains, undisturbed_gain) > policy.margin:
        verdict = "faster"
    elif gain < -error and max(*gains, undisturbed_gain) < -policy.margin:
        verdict = "slower"
    return Comparison(verdict, rival.mean, gain, error)


def launches_cheaper(host_us: float, rival_host_us: float, time_us: float) -> bool:
    """By enough CPU time that on a slower host, or in a busier program, the rival would lose."""
    return rival_host_us - host_us > max(0.25 * rival_host_us, 0.05 * time_us)


def rounds_agree(ours: Rounds, theirs: Rounds, policy: Policy) -> bool:
    """Whether a gain is clear of its spread between rounds, each of which counts as one sample."""
    both = zip(ours, theirs, strict=True)
    gains = [math.log(estimate(b, policy).mean / estimate(a, policy).mean) for a, b in both]
    return fmean(gains) > CAUTION * _student_t(len(gains)) * stdev(gains) / math.sqrt(len(gains))


def speed(ours: Rounds, baselines: Sequence[Rounds], policy: Policy) -> Speed:
    """A gain is over the first of the baseline's forms, and the others at their best. A loss is to all."""
    verdicts = [compare(ours, each, policy).verdict for each in baselines]
    if set(verdicts) == {"slower"}:
        return "slower"
    beats_all = all(_undisturbed_gain(ours, each) > policy.margin for each in baselines)
    return "faster" if verdicts[0] == "faster" and beats_all else "too_close"


def confirmed_speed(result: Result, gpu: str) -> Speed | None:
    """A confirmation's verdict. Older runs stored none, so their baseline is taken to be as noisy as they."""
    if result.verdict or result.status != "ok" or not (result.score and result.time_us):
        return result.verdict
    noise = (CPU if gpu == "cpu" else GPU).margin + 2 * (result.error_us or 0) / result.time_us
    return "faster" if result.score < 1 - noise else "slower" if result.score > 1 + noise else "too_close"


def load_differs(one: float, other: float) -> bool:
    """Whether two times of one program are too far apart to have been taken under the same load."""
    return max(one, other) > SAME_LOAD * min(one, other)


def _undisturbed_gain(ours: Rounds, theirs: Rounds) -> float:
    return 1 - low(_pooled(ours)) / low(_pooled(theirs))


def _pooled(rounds: Rounds) -> list[float]:
    return [sample for part in rounds for sample in part]


def low(samples: Sequence[float]) -> float:
    """The lower quartile: what something takes when nothing gets in its way."""
    return sorted(samples)[len(samples) // 4]
