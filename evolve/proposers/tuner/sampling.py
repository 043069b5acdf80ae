"""The search over knobs: Optuna's TPE, kept from trying any setting twice.

Structures with mostly the same knobs are a family and share one study, so that what one of them has shown
about a load policy or a block size is not learned again for the next.
"""

from __future__ import annotations

import heapq
import itertools
import math
import random
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, TypeVar

from ...programs.knobs import Knob, Value

if TYPE_CHECKING:
    import optuna

Point = tuple[int, ...]  # For each knob, the index of its value.
T = TypeVar("T")
RANDOM_TRIALS = 3
DRAWS = 4  # For each knob, of which the sampler takes the best. Optuna's 24 explore a small grid too little.
WALKS = 200
REMEMBERED = 100  # The sampler slows as trials pile up, so it keeps so many of the best, and of the latest.


class Grid:
    """Every setting of one structure's knobs."""

    def __init__(self, knobs: Mapping[str, Knob]) -> None:
        from optuna.distributions import CategoricalDistribution, IntDistribution

        self.choices = {name: _ordered(knob.choices) for name, knob in knobs.items()}
        self.size = math.prod(map(len, self.choices.values()))
        # A number's neighbours tell of it, so numbers are searched by rank. Other values have no order.
        self.space = {
            f"{name} {values}": IntDistribution(0, len(values) - 1)
            if _numeric(values)
            else CategoricalDistribution(range(len(values)))
            for name, values in self.choices.items()
        }

    def point(self, setting: Mapping[str, Value]) -> Point | None:
        try:
            return tuple([values.index(setting[name]) for name, values in self.choices.items()])
        except (KeyError, ValueError):  # A first guess that was not among the declared choices.
            return None

    def setting(self, point: Point) -> dict[str, Value]:
        return {name: values[i] for (name, values), i in zip(self.choices.items(), point, strict=True)}

    def free_near(self, point: Point, taken: Collection[Point], chance: random.Random) -> Point:
        """By ever longer random walks, and in a grid that is all but full by a search. One has to be free."""
        knobs = list(self.choices.values())
        for attempt in range(WALKS):
            nearby = list(point)
            for _ in range(math.ceil(attempt / 12)):
                values = knobs[k := chance.randrange(len(knobs))]
                step = max(0, min(len(values) - 1, nearby[k] + chance.choice((-1, 1))))
                nearby[k] = step if _numeric(values) and attempt < 48 else chance.randrange(len(values))
            if tuple(nearby) not in taken:
                return tuple(nearby)
        everywhere = itertools.product(*(chance.sample(range(len(values)), len(values)) for values in knobs))
        return next(other for other in everywhere if other not in taken)


class Family:
    def __init__(self, founder: Grid, chance: random.Random) -> None:
        self.knobs, self.chance = set(founder.space), chance
        self._start([])

    def takes(self, grid: Grid) -> bool:
        return 2 * len(self.knobs & set(grid.space)) > max(len(self.knobs), len(grid.space))

    def ask(self, grid: Grid, taken: Collection[Point]) -> Point:
        """Until its result is told, the sampler takes it for a poor one, and so spreads those in flight."""
        trial = self.study.ask(dict(grid.space))
        point = grid.free_near(tuple(trial.params[key] for key in grid.space), taken, self.chance)
        self.in_flight[grid, point] = trial
        return point

    def tell(self, grid: Grid, results: list[tuple[Point, float]]) -> None:
        """Oldest first. Lower is better, and a failure is infinite."""
        from optuna.trial import TrialState, create_trial

        for point, _ in results:  # The setting that was run may be a neighbour of the one that was drawn.
            if drawn := self.in_flight.pop((grid, point), None):
                self.study.tell(drawn, state=TrialState.FAIL)
        for point, score in _memorable(results, lambda result: result[1]):
            params = dict(zip(grid.space, point, strict=True))
            self.trials.append(create_trial(params=params, distributions=dict(grid.space), value=score))
            self.study.add_trial(self.trials[-1])
        if len(self.trials) >= 3 * REMEMBERED:
            self._start(_memorable(self.trials, lambda trial: trial.value or 0))

    def _start(self, trials: list[optuna.trial.FrozenTrial]) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = self.chance.getrandbits(32)
        with warnings.catch_warnings(action="ignore"):  # Optuna 4 calls the liar experimental.
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=RANDOM_TRIALS,
                n_ei_candidates=DRAWS,
                multivariate=False,
                constant_liar=True,
                seed=seed,
            )
        self.in_flight: dict[tuple[Grid, Point], optuna.Trial] = {}
        self.trials, self.study = trials, optuna.create_study(sampler=sampler)
        self.study.add_trials(trials)


def _memorable(trials: list[T], score: Callable[[T], float]) -> list[T]:
    if len(trials) <= 2 * REMEMBERED:
        return trials
    return heapq.nsmallest(REMEMBERED, trials[:-REMEMBERED], key=score) + trials[-REMEMBERED:]


def _numeric(values: tuple[Value, ...]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _ordered(values: tuple[Value, ...]) -> tuple[Value, ...]:
    return tuple(sorted(values, key=lambda value: float(value or 0))) if _numeric(values) else values
