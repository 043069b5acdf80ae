"""What to ask of a model next: on which island, from which parent, and by which operator."""

import random
from dataclasses import dataclass, replace

from ..evaluator.protocol import UsageError
from ..storage.records import FAILURES, Candidate, Operator, Structure
from .archive import REPAIRS, Archive
from .population import HOPELESS, ISLANDS

OPERATORS: dict[Operator, float] = {"edit": 0.4, "rewrite": 0.3, "crossover": 0.15, "port": 0.15}
MIGRATE_EVERY = 12  # Tickets.
FROM_ALL_ISLANDS = 0.25  # How often the parent is the fastest of all, whatever the island.


@dataclass(frozen=True)
class Plan:
    operator: Operator
    island: int
    parent: Candidate
    others: tuple[Candidate, ...] = ()  # A crossover's second parent, or inspirations.
    failure: Candidate | None = None  # What a repair is to fix: the parent, or edits that did not apply.

    @property
    def repairs(self) -> int:
        return self.failure.repairs - 1 if self.failure else REPAIRS


def plan(archive: Archive, number: int, chance: random.Random) -> Plan:
    """The plan for the ticket of this number. It changes the archive, so call it in a transaction."""
    population, island = archive.population, (number - 1) % ISLANDS
    if number % MIGRATE_EVERY == 0:
        population.migrate()
    if repair := _repair(archive):
        return repair
    everyone = population.elites()
    if not everyone:
        return _from_untimed_seed(archive, island, chance)
    elites = population.elites(island) or everyone
    parent = everyone[0] if chance.random() < FROM_ALL_ISLANDS else _draw(elites, chance)
    archive.store.save(replace(parent, asked=parent.asked + 1))
    strangers = [
        elite for elite in everyone if elite.cell != parent.cell and elite.score <= parent.score * HOPELESS
    ]
    operator = _operator(archive, chance, can_cross=bool(strangers))
    others = [_draw(strangers, chance)] if strangers and operator in ("crossover", "rewrite") else []
    return Plan(
        operator, island, archive.candidate(parent.best), tuple(archive.candidate(o.best) for o in others)
    )


def _draw(elites: list[Structure], chance: random.Random) -> Structure:
    """Favours the fastest, and those that have seldom been a parent."""
    weights = [1 / (rank**2 * (1 + elite.asked) ** 0.5) for rank, elite in enumerate(elites, 1)]
    return chance.choices(elites, weights)[0]


def _operator(archive: Archive, chance: random.Random, can_cross: bool) -> Operator:
    possible = {"crossover": can_cross, "port": archive.gpu != "cpu"}
    weights = [weight * possible.get(name, True) for name, weight in OPERATORS.items()]
    return chance.choices(list(OPERATORS), weights)[0]


def _repair(archive: Archive) -> Plan | None:
    """An idea is not dropped for the faults of its first implementation."""
    failure = archive.latest_repairable()
    if failure is None:
        return None
    archive.store.save(replace(failure, repairs=0))
    parent = failure if failure.digest else archive.candidate(str(failure.parent))
    return Plan("repair", failure.island, parent, failure=failure)


def _from_untimed_seed(archive: Archive, island: int, chance: random.Random) -> Plan:
    """For when no seed has been evaluated yet, or all of them failed."""
    seeds = [seed for seed in archive.store.where(Candidate, "origin", "seed") if seed.status != "duplicate"]
    if not seeds:
        raise UsageError(f"{archive.store.folder} has no seed. Start a new run.")
    seed = chance.choice([seed for seed in seeds if seed.status not in FAILURES] or seeds)
    return Plan(
        "rewrite" if seed.status in FAILURES else _operator(archive, chance, can_cross=False), island, seed
    )
