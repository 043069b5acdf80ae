"""What an endpoint sent back, and how to read JSON whose shape cannot be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    text: str
    body: Any  # None unless the text is JSON.


def at(value: Any, *path: str | int) -> Any:
    """What lies at a path in JSON of any shape, or None."""
    for step in path:
        try:
            value = None if isinstance(value, str) else value[step]
        except (LookupError, TypeError):
            return None
    return value


def number(value: Any) -> float | None:
    """The value, if it can be a count, a price or a number of seconds."""
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e12 else None
