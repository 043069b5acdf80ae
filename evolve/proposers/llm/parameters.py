"""The optional parameters of a request, and how they give way to what a model refuses."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from ...evaluator.protocol import Json
from .faults import OUT_OF_TOKENS, TOO_LONG, UNKNOWN_PARAMETER, ApiError

ROOM_FOR_REPLY = re.compile(r"max_(completion_|new_)?tokens|(the|for) (completion|output)|output tokens")


@dataclass(frozen=True)
class Parameters:
    limit: int  # Tokens in a reply, reasoning included.
    temperature: float | None
    reasoning_effort: str | None
    limit_names: tuple[str, ...] = ("max_tokens", "max_completion_tokens")  # Those not yet refused.
    crowded: float = math.inf  # A prompt this long leaves less than `limit`, and gets whatever is left.

    def to_send(self, prompt: str) -> Json:
        limit = dict.fromkeys(self.limit_names[:1], self.limit) if len(prompt) < self.crowded else {}
        others: Json = {"temperature": self.temperature, "reasoning_effort": self.reasoning_effort}
        return limit | {name: value for name, value in others.items() if value is not None}

    def adapted(self, prompt: str, error: ApiError) -> Parameters | None:
        """What to send next, or None if the error is not about the parameters."""
        sent, words = self.to_send(prompt), error.words
        name = next((name for name in self.limit_names if name in sent), None)
        lower = [n for n in map(int, re.findall(r"(?<![\w.-])\d{4,7}\b", words)) if 1000 <= n < self.limit]
        if error.status in (400, 413, 422, 429) and error.has(TOO_LONG):
            window = re.search(r"context length (?:is|of) (\d{1,9})", words)
            crowded = 0 if window and int(window[1]) <= self.limit else len(prompt)
            return replace(self, crowded=crowded) if name and ROOM_FOR_REPLY.search(words) else None
        if error.status == 402 and not error.temporary:  # OpenRouter says how many tokens the credit covers.
            return replace(self, limit=max(lower)) if name and name in words and lower else None
        if error.status not in (400, 422) or error.has(OUT_OF_TOKENS):
            return None
        if "temperature" in sent and "temperature" in words:
            return replace(self, temperature=None)
        if "reasoning_effort" in sent and "reasoning_effort" in words and error.has(UNKNOWN_PARAMETER):
            return replace(self, reasoning_effort=None)
        if name and (name in words or "maxoutputtokens" in words):
            return (
                replace(self, limit=max(lower)) if lower else replace(self, limit_names=self.limit_names[1:])
            )
        return None
