"""What to ask of a model next: which idea gets the reply, and by which operator.

A seed, a rewrite, a port or a crossover begins an idea, and edits, repairs and tuning carry it on. An idea is
ranked by the time that it may yet reach, so that a first attempt is not dropped for being unpolished.
"""

import random
from dataclasses import dataclass, replace

from ..evaluator.protocol import UsageError
from ..programs import features
from ..storage import ideas
from ..storage.records import FAILURES, Candidate, Operator, Ticket
from .archive import REPAIRS, Archive
from .population import HOPELESS

IN_PLAY = 30  # The ideas behind this many of the fastest structures, and of the latest replies.
GAIN = 1.02  # A ratio of scores. A smaller step is no sign that an idea has more to give.
HEADROOM = 0.5  # The share of a new idea's distance from the floor that edits are hoped to remove.
AFTER_EDIT = 0.85  # What is left of that hope after each edit,
AFTER_MISS = 0.6  # and after each prompt since the idea's last gain.
MAX_COUNT = 60  # Of edits and of misses. No hope is left by then, and counting on would slow a long run.
# For the fastest idea, by the prompts since its last gain. After the last, they start again.
OPERATORS: tuple[Operator, ...] = ("edit", "rewrite", "edit", "crossover", "rewrite", "port")


@dataclass(frozen=True)
class Plan:
    operator: Operator
    parent: Candidate
    others: tuple[Candidate, ...] = ()  # A crossover's second parent, or inspirations.
    failure: Candidate | None = None  # What a repair is to fix: the parent, or edits that did not apply.
    misses: int = 0  # Earlier prompts from this parent, or one as fast, that have brought no gain so far.
    is_behind: bool = False  # Whether the parent was chosen over a faster one, for what it may yet reach.

    def ticket(self, number: int, created: float, prompt: str) -> Ticket:
        return Ticket(
            number=number,
            id=f"t{number}",
            operator=self.operator,
            parent=self.parent.id,
            parent_score=self.parent.score,
            others=" ".join(other.id for other in self.others),
            idea=(self.failure or self.parent).idea,
            repairs=self.failure.repairs - 1 if self.failure else REPAIRS,
            created=created,
            prompt=prompt,
        )


@dataclass(frozen=True)
class Idea:
    best: Candidate
    score: float
    edits: int
    misses: int

    def hoped_score(self, floor: float) -> float:
        headroom = HEADROOM * AFTER_EDIT**self.edits * AFTER_MISS**self.misses
        return self.score - headroom * max(0, self.score - floor)


def plan(archive: Archive, chance: random.Random) -> Plan:
    """It changes the archive, so call it in a transaction."""
    ranked = _ideas(archive)
    if repair := _repair(archive, ranked):
        return repair
    if not ranked:
        return _from_untimed_seed(archive, chance)
    floor = _floor(archive)
    fastest, *slower = ranked
    for idea in sorted(slower, key=lambda idea: idea.hoped_score(floor)):
        if idea.hoped_score(floor) < fastest.hoped_score(floor) and not is_plain(archive, idea.best):
            return Plan("edit", idea.best, misses=idea.misses, is_behind=True)
    return _from_fastest(archive, fastest, chance)


def is_plain(archive: Archive, candidate: Candidate) -> bool:
    """Whether it is a seed that only calls PyTorch, which has no kernel to edit, port or cross."""
    is_seed = not ideas.has_reply(archive.store, candidate.idea)
    return is_seed and features.language(archive.source(candidate)) == "PyTorch"


def _ideas(archive: Archive) -> list[Idea]:
    """Those that could yet be the fastest, fastest first."""
    store, ranked = archive.store, list[Idea]()
    for best in ideas.in_play(store, IN_PLAY):
        assert best.score
        if ranked and best.score * (1 - HEADROOM) > ranked[0].score:
            break
        misses = ideas.prompts_from(store, best.idea, best.score * GAIN, MAX_COUNT)
        ranked.append(Idea(best, best.score, ideas.edits_of(store, best.idea, MAX_COUNT), misses))
    return ranked


def _floor(archive: Archive) -> float:
    machine = archive.machine
    return (
        machine.floor_us / machine.baseline_us if machine and machine.floor_us and machine.baseline_us else 0
    )


def _from_fastest(archive: Archive, idea: Idea, chance: random.Random) -> Plan:
    parent, operator = idea.best, _operator(idea.misses, chance)
    if is_plain(archive, parent):
        return Plan("rewrite", parent, misses=idea.misses)
    other = _of_another_kind(archive, idea, chance) if operator in ("crossover", "rewrite") else None
    if (operator == "crossover" and not other) or (operator == "port" and not _can_port(archive, parent)):
        operator = "rewrite"
    return Plan(operator, parent, (other,) if other else (), misses=idea.misses)


def _operator(misses: int, chance: random.Random) -> Operator:
    return OPERATORS[misses % len(OPERATORS)] if misses < MAX_COUNT else chance.choice(OPERATORS)


def _can_port(archive: Archive, parent: Candidate) -> bool:
    return archive.gpu != "cpu" and features.language(archive.source(parent)) in ("CUDA", "Triton")


def _of_another_kind(archive: Archive, idea: Idea, chance: random.Random) -> Candidate | None:
    """A fast kernel of another idea, from another cell of the grid. The faster ones are likelier."""
    _, *elites = archive.population.elites()  # The first is the parent's cell.
    others = [archive.candidate(elite.best) for elite in elites if elite.score <= idea.score * HOPELESS]
    others = [other for other in others if other.idea != idea.best.idea and not is_plain(archive, other)]
    weights = [1 / rank**2 for rank in range(1, len(others) + 1)]
    return chance.choices(others, weights)[0] if others else None


def _repair(archive: Archive, ranked: list[Idea]) -> Plan | None:
    """An idea is not dropped for the faults of its first implementation."""
    while failure := archive.latest_repairable():
        archive.store.save(replace(failure, repairs=0))
        if not ranked or _is_worth_repairing(archive, failure, ranked[0].score):
            parent = failure if failure.digest else archive.candidate(str(failure.parent))
            return Plan("repair", parent, failure=failure)
    return None


def _is_worth_repairing(archive: Archive, failure: Candidate, best_score: float) -> bool:
    """Not a seed, nor a repair that left the error as it was, nor an edit that a gain has since overtaken."""
    if failure.parent is None:
        return False
    parent = archive.candidate(failure.parent)
    if parent.status in FAILURES:
        return (parent.status, parent.reason) != (failure.status, failure.reason)
    is_edit = parent.idea == failure.idea
    return not (is_edit and parent.score and parent.score > best_score * GAIN)


def _from_untimed_seed(archive: Archive, chance: random.Random) -> Plan:
    """For when no seed has been evaluated yet, or all of them failed."""
    seeds = [seed for seed in archive.store.where(Candidate, "origin", "seed") if seed.status != "duplicate"]
    if not seeds:
        raise UsageError(f"{archive.store.folder} has no seed. Start a new run.")
    seeds = [seed for seed in seeds if seed.status not in FAILURES] or seeds
    repeats = [seed for seed in seeds if is_plain(archive, seed)][1:]  # They tell a model nothing new.
    seed = chance.choice([seed for seed in seeds if seed not in repeats])
    misses = ideas.prompts_from(archive.store, seed.idea, None, MAX_COUNT)
    operator = _operator(misses, chance)
    if seed.status in FAILURES or is_plain(archive, seed) or operator == "crossover":
        operator = "rewrite"
    return Plan(
        "edit" if operator == "port" and not _can_port(archive, seed) else operator, seed, misses=misses
    )
