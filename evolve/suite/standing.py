"""What a run's archive says about the gains that it has left."""

from dataclasses import dataclass

from ..search.archive import Archive
from ..storage import reading, stored, suites
from ..support.text import against_baseline, microseconds

CAPS = {"max_tokens_total": "tokens", "max_cost": "cost"}  # Each setting, with its field of `Spending`.


@dataclass(frozen=True)
class Standing:
    worth: float
    best: str | None  # The winner, in words.
    room: float | None
    recent_gain: float
    proposals: int  # Under the present limits.
    stale: int  # Those of them that came after the winner.
    spent: stored.Spending
    home: str | None  # The GPU that confirmed the winner. On any other, that has to be timed again.

    def used(self, cap: str) -> float:
        return getattr(self.spent, CAPS[cap]) or 0


def standing(archive: Archive, worth: float, last_before: int) -> Standing:
    """Proposals are counted from after the candidate with the number `last_before`."""
    store, leader, best, room = archive.store, archive.leader(), None, None
    if leader and leader.time_us and (machine := archive.timed_on(leader)):
        verdict = against_baseline(archive.reported(leader), archive.brief.baseline_name)
        best = f"{microseconds(leader.time_us)}, {verdict}"
        room = max(1 - machine.floor_us / leader.time_us, 0.0) if machine.floor_us else None
    return Standing(
        worth=worth,
        best=best,
        room=room,
        recent_gain=_recent_gain(archive),
        proposals=suites.count_proposals(store, last_before),
        stale=suites.count_proposals(store, max(last_before, leader.number if leader else 0)),
        spent=reading.spending(store),
        home=archive.machine.uuid if archive.machine else None,
    )


def worth_of(archive: Archive) -> float:
    """A task whose worth is no positive number comes last, but is not left out."""
    worth = archive.problem.spec.get("worth", 1)
    return float(worth) if isinstance(worth, int | float) and 1e-9 < worth < 1e15 else 1e-9


def _recent_gain(archive: Archive) -> float:
    """Over the best of the seeds and of those that led in the first half of the run's own time."""
    store, leader = archive.store, archive.leader()
    halfway = store.get("clock", 0.0) / 2
    early = (each for each in reading.confirmations(store) if each.promoted and each.finished <= halfway)
    rivals = [reading.best_seed(store), *(archive.candidate(each.candidate) for each in early)]
    before = min((each.score for each in rivals if each and each.score), default=None)
    return max(1 - leader.score / before, 0.0) if leader and leader.score and before else 0.0
