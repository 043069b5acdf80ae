"""The search over one structure's knobs: Optuna's TPE, kept from trying any setting twice."""

from __future__ import annotations

import itertools
import math
import random
import warnings
from collections.abc import Mapping

from ..program import Knob, Value

Point = tuple[int, ...]  # For each knob, the index of its value.
RANDOM_TRIALS = 3
REMEMBERED = 200  # The sampler's cost grows with its trials, so past these it hears only of good ones.


class KnobSearch:
    def __init__(self, knobs: Mapping[str, Knob], seed: int) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.choices = {name: _ordered(knob.choices) for name, knob in knobs.items()}
        self.size = math.prod(map(len, self.choices.values()))
        self.chance = random.Random(seed)
        self.taken: set[Point] = set()
        self.scores: dict[Point, float] = {}
        # A number's neighbours tell of it, so numbers are searched by rank. Other values have no order.
        self.space: dict[str, optuna.distributions.BaseDistribution] = {
            name: optuna.distributions.IntDistribution(0, len(values) - 1)
            if _numeric(values)
            else optuna.distributions.CategoricalDistribution(range(len(values)))
            for name, values in self.choices.items()
        }
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed % (1 << 32))
        self.study = optuna.create_study(sampler=sampler)

    def ask(self) -> dict[str, Value] | None:
        """None once every setting is taken."""
        import optuna

        if len(self.taken) >= self.size:
            return None
        trial = self.study.ask(self.space)
        self.study.tell(trial, state=optuna.trial.TrialState.FAIL)  # `tell` adds the setting that was run.
        point = self._nearest_free(tuple(trial.params[name] for name in self.choices))
        self.taken.add(point)
        return {
            name: values[index] for (name, values), index in zip(self.choices.items(), point, strict=True)
        }

    def tell(self, setting: Mapping[str, Value], score: float | None) -> None:
        """Lower is better, a failure is infinite, and None only marks the setting as taken."""
        import optuna

        try:
            point = tuple(values.index(setting[name]) for name, values in self.choices.items())
        except (KeyError, ValueError):  # A value that is not among the declared choices.
            return
        self.taken.add(point)
        if score is None or point in self.scores:
            return
        if len(self.scores) < REMEMBERED or score < 1.02 * min(self.scores.values()):
            params = dict(zip(self.choices, point, strict=True))
            self.study.add_trial(
                optuna.trial.create_trial(params=params, distributions=self.space, value=score)
            )
        self.scores[point] = score

    def _nearest_free(self, point: Point) -> Point:
        sizes = [len(values) for values in self.choices.values()]
        for turns in itertools.count():
            nearby = list(point)
            for _ in range(math.ceil(turns / 12)):
                knob = self.chance.randrange(len(sizes))
                nearby[knob] = self.chance.randrange(sizes[knob])
            if tuple(nearby) not in self.taken:
                break
        return tuple(nearby)


def _numeric(values: tuple[Value, ...]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _ordered(values: tuple[Value, ...]) -> tuple[Value, ...]:
    return tuple(sorted(values, key=lambda value: float(value or 0))) if _numeric(values) else values
