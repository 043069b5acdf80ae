"""Which knobs mattered, for the fastest structures."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..storage.records import Candidate

STRUCTURES = 4
FEWEST_TRIALS = 3
SPARE_TRIALS = 2  # Beyond the unknowns of the fit, which would otherwise only repeat the noise.


@dataclass(frozen=True)
class Knob:
    name: str
    effect: float | None  # How much longer its worst value takes than its best, other knobs being equal.
    trials: dict[str, list[Candidate]]  # For each value, fastest first.


@dataclass(frozen=True)
class Tuning:
    trials: list[Candidate]  # Fastest first.
    knobs: list[Knob]
    marked: Candidate  # The run's winner if it is among the trials, and otherwise the fastest.


def tunings(ranked: Sequence[Candidate], winner: Candidate | None = None) -> list[Tuning]:
    """The winner's structure first, then the others by their fastest trials."""
    structures: dict[str | None, list[Candidate]] = defaultdict(list)
    for candidate in ranked:
        structures[candidate.structure].append(candidate)
    tuned = [trials for trials in structures.values() if len(trials) >= FEWEST_TRIALS]
    tuned.sort(key=lambda trials: winner not in trials)
    return [
        Tuning(trials, _knobs(trials), winner if winner and winner in trials else trials[0])
        for trials in tuned[:STRUCTURES]
    ]


def _knobs(trials: list[Candidate]) -> list[Knob]:
    turned = {name: values for name in trials[0].knobs if len(values := _by_value(trials, name)) > 1}
    effects = _effects(trials, turned)
    knobs = [Knob(name, effects.get(name), values) for name, values in turned.items()]
    return sorted(knobs, key=lambda knob: -(knob.effect or 0))


def _by_value(trials: list[Candidate], name: str) -> dict[str, list[Candidate]]:
    def order(trial: Candidate) -> tuple[float, str]:
        value = trial.knobs.get(name)
        return (value, "") if isinstance(value, int | float) else (0, repr(value))

    values: dict[str, list[Candidate]] = defaultdict(list)
    for trial in sorted(trials, key=order):
        values[repr(trial.knobs.get(name))].append(trial)
    return values


def _effects(trials: list[Candidate], turned: dict[str, dict[str, list[Candidate]]]) -> dict[str, float]:
    """Least squares on log time, with a term for each value.

    The tuner turns several knobs at once, so a value's own times would also carry the others' effects.
    """
    terms = [(name, value) for name, values in turned.items() for value in list(values)[1:]]
    if len(trials) < 1 + len(terms) + SPARE_TRIALS:
        return {}
    design = np.array([[1.0, *(repr(t.knobs.get(name)) == value for name, value in terms)] for t in trials])
    weights, _, rank, _ = np.linalg.lstsq(design, np.log([trial.score or 1 for trial in trials]), rcond=None)
    if rank <= len(terms):  # Two values only ever came together, so they cannot be told apart.
        return {}
    levels = {name: [0.0] for name in turned}
    for (name, _), weight in zip(terms, weights[1:], strict=True):
        levels[name].append(weight)
    return {name: float(np.expm1(np.ptp(found))) for name, found in levels.items()}
