"""The programs that can be parents: islands, each a MAP-Elites grid of structures.

A structure has one place, that of its fastest setting, so that its knob variants crowd nothing out.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..evaluator.protocol import Result
from ..programs import features, program
from ..programs.knobs import Knob
from ..storage import structures
from ..storage.records import Candidate, Structure
from ..storage.store import Store

ISLANDS = 4
HOPELESS = 3.0  # A ratio of scores. No knob closes such a gap, and the slower has nothing to teach.
DEPTH = 3  # A cell keeps its runners-up, since tuning can move its elite to another cell.


def grid_size(knobs: Mapping[str, Knob]) -> int:
    """The number of settings, up to what SQLite can hold."""
    return min(math.prod(len(knob.choices) for knob in knobs.values()), 1 << 62)


class Population:
    def __init__(self, store: Store) -> None:
        self.store = store

    def structure(self, name: str | None) -> Structure | None:
        return self.store.by_id(Structure, name)

    def elites(self, island: int | None = None) -> list[Structure]:
        """The fastest of each cell, fastest first: on one island, or over all of them."""
        cells: dict[str, Structure] = {}
        for resident in structures.residents(self.store, island):
            cells.setdefault(resident.cell, resident)
        return list(cells.values())

    def count(self, name: str) -> None:
        """One more setting of a structure is in the queue."""
        if known := self.structure(name):
            untried = max(0, known.untried - 1)
            self.store.save(replace(known, tried=known.tried + 1, untried=untried, stale=known.stale + 1))

    def update(self, name: str, result_of: Callable[[Candidate], Result]) -> None:
        """Bring a structure up to date with its candidates' scores."""
        store, known = self.store, self.structure(name)
        best = next(iter(structures.fastest_variants(store, name, limit=1)), None)
        if best is None:
            structures.remove(store, name)
            return
        assert best.digest and best.score
        if known and known.best == best.id:
            if known.score != best.score:
                store.save(replace(known, score=best.score))
            return
        tried = known.tried if known else structures.count_variants(store, name)
        stale = structures.count_variants(store, name, after=best.number)
        source = store.read_program(best.digest)
        settings = grid_size(program.knobs(source))
        cell, asked = features.cell(source, result_of(best)), known.asked if known else 0
        untried = max(0, settings - tried)
        store.save(Structure(name, best.id, best.score, cell, tried, untried, stale, asked))
        structures.settle(store, name, cell, best.island, DEPTH)

    def migrate(self) -> None:
        """Each island's fastest structure also settles on the next."""
        islands = [structures.residents(self.store, island) for island in range(ISLANDS)]
        for island, residents in enumerate(islands):
            for fastest in residents[:1]:
                structures.settle(self.store, fastest.id, fastest.cell, (island + 1) % ISLANDS, DEPTH)
