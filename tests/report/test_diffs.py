"""The diff between a program and its parent."""

import difflib
import random

from hypothesis import given
from hypothesis import strategies as st

from evolve.report import diffs


@given(
    st.lists(st.integers(0, 5), max_size=40),
    st.integers(0, 40),
    st.integers(0, 9),
    st.lists(st.integers(0, 9), max_size=9),
)
def test_a_diff_turns_the_parent_into_the_child(old, start, length, inserted):
    new = old[:start] + inserted + old[start + length :]
    rows = [row for hunk in diffs.hunks(old, new) for row in hunk]
    assert all((not a or old[a - 1] == text) and (not b or new[b - 1] == text) for a, b, text in rows)
    removed, added = {a for a, b, _ in rows if not b}, {b for a, b, _ in rows if not a}
    kept = [text for line, text in enumerate(old, 1) if line not in removed]
    assert kept == [text for line, text in enumerate(new, 1) if line not in added]


def test_an_ordinary_diff_is_the_one_that_difflib_gives():
    old, chance = [f"line {number}" for number in range(60)], random.Random(0)
    for _ in range(200):
        new = list(old)
        for edit in range(chance.randrange(5)):
            start = chance.randrange(len(new) + 1)
            new[start : start + chance.randrange(3)] = [f"new {edit}"] * chance.randrange(2)
        assert list(diffs.unified(old, new)) == list(difflib.unified_diff(old, new, lineterm=""))[2:]


def test_a_diff_stops_searching_before_its_work_grows_quadratically(monkeypatch):
    """Every other line differs, so difflib would search all that remains for each of the 5,000 others."""
    searched, search = [], difflib.SequenceMatcher.find_longest_match

    def counted(matcher, alo, ahi, blo, bhi):
        searched.append(ahi - alo)
        return search(matcher, alo, ahi, blo, bhi)

    monkeypatch.setattr(difflib.SequenceMatcher, "find_longest_match", counted)
    old = list(range(10_000))
    new = [-line if line % 2 else line for line in old]
    (rows,) = diffs.hunks(old, new)
    assert 0 < sum(searched) < 100 * len(old)
    assert [text for a, _, text in rows if a] == old and [text for _, b, text in rows if b] == new
