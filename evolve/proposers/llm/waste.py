"""Counts the requests that brought nothing: those refused, and those whose reply was empty or cut short."""

from collections import Counter

from ...evaluator.protocol import UsageError

MOST_IN_A_ROW = 8


class Waste:
    """Tells bad luck from a fault that lasts, and limits how many requests it takes to find out."""

    def __init__(self) -> None:
        self.answering = False  # Whether the latest request to end brought a reply.
        self._replies = self._in_a_row = 0
        self._by_model: Counter[str] = Counter()  # One model's replies must not hide another's refusals.
        self._faults: dict[str, UsageError] = {}  # The latest of each model.

    def add(self, model: str, fault: UsageError, requests: int = 1) -> None:
        """`fault` is what to tell the user if this turns out to last."""
        self.answering, self._faults[model] = False, fault
        self._in_a_row += requests
        self._by_model[model] += requests

    def clear(self, model: str) -> None:
        """The model has given a whole reply."""
        self.answering, self._in_a_row = True, 0
        self._replies += 1
        del self._by_model[model]

    def room(self) -> int:
        """How many requests may be under way, given that all may be wasted. Each reply allows one more."""
        if self.lasting():
            return 0
        return MOST_IN_A_ROW + self._replies if self.answering else MOST_IN_A_ROW - self._in_a_row

    def lasting(self) -> UsageError | None:
        """The fault, if it has repeated too often. A reply that is still under way can clear it."""
        for model, wasted in self._by_model.most_common(1):
            if max(wasted, self._in_a_row) >= MOST_IN_A_ROW:
                return self._faults[model]
        return None
