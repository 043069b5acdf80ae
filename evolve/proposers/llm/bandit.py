"""Which model to ask: Thompson sampling on what each one's latest replies brought."""

from __future__ import annotations

import random
from collections.abc import Sequence

from ...storage.store import Store

WINDOW = 200  # Tickets. Gains grow rare as a run goes on, so old ones say little.
GAIN = 0.995  # Of the parent's score, after any tuning.
MERELY_CORRECT = 0.2  # Of a gain's reward.


def choose(store: Store, models: Sequence[str], chance: random.Random) -> str:
    if len(models) == 1:
        return models[0]
    rows = store.rows(
        """
        SELECT model, count(*), total(CASE WHEN structures.score < ? * parent_score THEN 1
                                           WHEN status = 'ok' THEN ? END)
        FROM (SELECT id, model, parent_score FROM tickets ORDER BY number DESC LIMIT ?) AS latest
        JOIN candidates ON ticket = latest.id LEFT JOIN structures ON structures.id = structure
        WHERE status NOT IN ('queued', 'infra_error') GROUP BY model
        """,
        *(GAIN, MERELY_CORRECT, WINDOW),
    )
    records = {model: (reward, replies - reward) for model, replies, reward in rows}

    def draw(model: str) -> float:
        won, lost = records.get(model, (0, 0))
        return chance.betavariate(1 + won, 1 + lost)

    return max(models, key=draw)
