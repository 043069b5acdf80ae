from dataclasses import replace

import pytest
import synthetic

from evolve.evaluator.protocol import Problem
from evolve.suite.standing import standing, worth_of


def test_only_a_gain_in_the_latter_half_of_a_search_is_recent(tmp_path):
    archive, _ = synthetic.small(tmp_path / "run")  # The seed takes 95 µs, the best 81 and the floor 75.
    store = archive.store
    store.put("clock", 100.0)
    store.execute("UPDATE evaluations SET finished = 10")
    old = standing(archive, 1, last_before=0)
    assert (old.recent_gain, old.proposals, old.stale) == (0, 7, 5)
    assert old.room == pytest.approx(6 / 81) and old.best.startswith("81.00 µs, 1.235x")
    store.execute("UPDATE evaluations SET finished = 90 WHERE candidate = ?", archive.leader().id)
    new = standing(archive, 1, last_before=6)
    assert new.recent_gain == pytest.approx(1 - 81 / 90) and (new.proposals, new.stale) == (2, 2)


@pytest.mark.parametrize(
    ("spec", "worth"), [({}, 1), ({"worth": 0.25}, 0.25), ({"worth": 0}, 1e-9), ({"worth": "much"}, 1e-9)]
)
def test_worth(archive, spec, worth):
    archive.describe(replace(Problem("layer"), spec=spec))
    assert worth_of(archive) == worth
