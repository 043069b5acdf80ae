"""The archive of diverse fast kernels: a MAP-Elites grid, which keeps the fastest structure of each kind.

A structure has one place, that of its fastest setting, so that its knob variants crowd nothing out.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..evaluator.protocol import Result, UsageError
from ..programs import features, program
from ..programs.knobs import Knob
from ..storage import structures
from ..storage.records import Candidate, Structure
from ..storage.store import Store

HOPELESS = 3.0  # A ratio of scores. No knob closes such a gap, and the slower has nothing to teach.


def grid_size(knobs: Mapping[str, Knob]) -> int:
    """The number of settings, up to what SQLite can hold."""
    return min(math.prod(len(knob.choices) for knob in knobs.values()), 1 << 62)


class Population:
    def __init__(self, store: Store, result_of: Callable[[Candidate], Result]) -> None:
        self.store, self._result_of = store, result_of

    def structure(self, name: str | None) -> Structure | None:
        return self.store.by_id(Structure, name)

    def elites(self) -> list[Structure]:
        """The fastest of each cell, fastest first."""
        cells: dict[str, Structure] = {}
        for elite in map(self._on_current_axes, structures.fastest_in_cells(self.store)):
            cells.setdefault(elite.cell, elite)
        return list(cells.values())

    def count(self, name: str) -> None:
        """One more setting of a structure is in the queue."""
        if known := self.structure(name):
            untried = max(0, known.untried - 1)
            self.store.save(replace(known, tried=known.tried + 1, untried=untried, stale=known.stale + 1))

    def update(self, name: str) -> None:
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
        cell, untried = features.cell(source, self._result_of(best)), max(0, settings - tried)
        store.save(Structure(name, best.id, best.score, cell, tried, untried, stale))

    def _on_current_axes(self, structure: Structure) -> Structure:
        """An older run placed its structures on five other axes."""
        if len(structure.cell.split()) == len(features.AXES):
            return structure
        best = self.store.by_id(Candidate, structure.best)
        assert best and best.digest
        with contextlib.suppress(UsageError):  # A lost program is reported when it is needed.
            cell = features.cell(self.store.read_program(best.digest), self._result_of(best))
            return replace(structure, cell=cell)
        return replace(structure, cell=features.cell("", self._result_of(best)))
