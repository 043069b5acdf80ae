"""Line diffs for the report and the terminal, in time that grows no faster than the programs."""

import difflib
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

Line = TypeVar("Line", bound=Hashable)
CONTEXT = 3
STEPS, STEPS_PER_LINE = 500_000, 4  # What the search for common lines may spend.


class _BoundedMatcher(difflib.SequenceMatcher[Line], Generic[Line]):
    """difflib can take cubic time. Once its steps are spent, what is left counts as replaced whole."""

    def __init__(self, old: Sequence[Line], new: Sequence[Line]) -> None:
        super().__init__(None, old, new)
        self._steps = STEPS + STEPS_PER_LINE * (len(old) + len(new))
        places: dict[Line, list[int]] = vars(self)["b2j"]
        self._costs = [1 + len(places.get(line, ())) for line in old]

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if self._steps > 0:
            self._steps -= sum(self._costs[alo:ahi])
        if self._steps <= 0:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def hunks(old: list[Line], new: list[Line]) -> list[list[tuple[int, int, Line]]]:
    """Each row is its line in the old program and in the new, 0 where it is not there, and its text."""
    # difflib takes long over what is the same, so it gets only the middle.
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    old_end, new_end = len(old) - end, len(new) - end
    blocks = _BoundedMatcher(old[start:old_end], new[start:new_end]).get_matching_blocks()
    common = [(start + a, start + b, size) for a, b, size in blocks if size]
    found: list[list[tuple[int, int, Line]]] = [[]]
    a = b = 0
    for next_a, next_b, size in [(0, 0, start), *common, (old_end, new_end, end)]:
        found[-1] += [(i + 1, 0, old[i]) for i in range(a, next_a)]
        found[-1] += [(0, i + 1, new[i]) for i in range(b, next_b)]
        a, b = next_a + size, next_b + size
        after_change = CONTEXT if found[-1] else 0
        before_change = CONTEXT if (a, b) != (len(old), len(new)) else 0
        shown = [range(size)]
        if size > after_change + before_change:
            shown = [range(after_change), range(size - before_change, size)]
        for index, part in enumerate(shown):
            if index:
                found.append([])
            found[-1] += [(next_a + i + 1, next_b + i + 1, old[next_a + i]) for i in part]
    return [rows for rows in found if rows]


def unified(old: list[str], new: list[str]) -> Iterator[str]:
    """The hunks of a unified diff, without its two lines of file names."""
    for rows in hunks(old, new):
        before, after = [a for a, _, _ in rows if a], [b for _, b, _ in rows if b]
        yield f"@@ -{_span(before)} +{_span(after)} @@"
        yield from (("+" if not a else "-" if not b else " ") + text for a, b, text in rows)


def _span(lines: list[int]) -> str:
    return str(lines[0]) if len(lines) == 1 else f"{lines[0] if lines else 0},{len(lines)}"


def _shared(old: list[Line], new: list[Line]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))
