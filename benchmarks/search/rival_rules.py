"""Rivals of the search's own rule. They draw operators at fixed odds, and repair any failure."""

import random
from collections import Counter
from dataclasses import replace

from evolve.search.archive import Archive
from evolve.search.population import HOPELESS
from evolve.search.selection import Plan
from evolve.storage.records import Candidate, Operator, Structure

OPERATORS: dict[Operator, float] = {"edit": 0.4, "rewrite": 0.3, "crossover": 0.15, "port": 0.15}
ISLANDS = 4
MIGRATE_EVERY = 12  # Prompts.
FROM_ALL_ISLANDS = 0.25  # How often the parent is the fastest of all.


class AlwaysTheBest:
    def __init__(self) -> None:
        self.asked: Counter[str] = Counter()

    def __call__(self, archive: Archive, chance: random.Random) -> Plan:
        if failure := archive.latest_repairable():
            archive.store.save(replace(failure, repairs=0))
            return Plan("repair", failure, failure=failure)
        elites = archive.population.elites()
        parent = self.parent(archive, elites, chance)
        self.asked[parent.id] += 1
        others = [
            each for each in elites if each.cell != parent.cell and each.score <= parent.score * HOPELESS
        ]
        weights = [weight * (name != "crossover" or bool(others)) for name, weight in OPERATORS.items()]
        operator = chance.choices(list(OPERATORS), weights)[0]
        second = [archive.candidate(self.draw(others, chance).best)] if operator == "crossover" else []
        return Plan(operator, archive.candidate(parent.best), tuple(second))

    def parent(self, archive: Archive, elites: list[Structure], chance: random.Random) -> Structure:
        return elites[0]

    def draw(self, elites: list[Structure], chance: random.Random) -> Structure:
        """Favours the fastest, and those that have seldom been a parent."""
        weights = [1 / (rank**2 * (1 + self.asked[each.id]) ** 0.5) for rank, each in enumerate(elites, 1)]
        return chance.choices(elites, weights)[0]


class Islands(AlwaysTheBest):
    """The first release's rule: MAP-Elites grids that take turns, and pass their fastest on in a ring."""

    def __init__(self) -> None:
        super().__init__()
        self.homes: dict[str, int] = {}  # The island of each ticket.
        self.residents: list[dict[str, Structure]] = [{} for _ in range(ISLANDS)]
        self.next_candidate, self.turn = 1, 0

    def __call__(self, archive: Archive, chance: random.Random) -> Plan:
        for candidate in archive.candidates(self.next_candidate):
            if structure := archive.population.structure(candidate.structure):
                self.residents[self._home(candidate)][structure.id] = structure
            self.next_candidate = candidate.number + 1
        number = len(self.homes) + 1
        self.turn = (number - 1) % ISLANDS
        if number % MIGRATE_EVERY == 0:
            for island, elites in enumerate([self._elites(island) for island in range(ISLANDS)]):
                self.residents[(island + 1) % ISLANDS] |= {each.id: each for each in elites[:1]}
        plan = super().__call__(archive, chance)
        self.homes[f"t{number}"] = self._home(plan.failure) if plan.failure else self.turn
        return plan

    def parent(self, archive: Archive, elites: list[Structure], chance: random.Random) -> Structure:
        if chance.random() < FROM_ALL_ISLANDS:
            return elites[0]
        return self.draw(self._elites(self.turn) or elites, chance)

    def _home(self, candidate: Candidate) -> int:
        return self.homes[candidate.ticket] if candidate.ticket else (candidate.number - 1) % ISLANDS

    def _elites(self, island: int) -> list[Structure]:
        cells: dict[str, Structure] = {}
        for resident in sorted(self.residents[island].values(), key=lambda each: each.score):
            cells.setdefault(resident.cell, resident)
        return list(cells.values())
