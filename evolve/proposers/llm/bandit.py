"""Which model to ask: Thompson sampling on what each one's latest replies brought."""

import random
from collections.abc import Sequence

from ...storage import tickets
from ...storage.store import Store

WINDOW = 200  # Tickets. Gains grow rare as a run goes on, so old ones say little.
GAIN = 0.995  # Of the parent's score, after any tuning.
MERELY_CORRECT = 0.2  # Of a gain's reward.


def choose(store: Store, models: Sequence[str], chance: random.Random) -> str:
    if len(models) == 1:
        return models[0]
    rewards: dict[str, list[float]] = {}
    for model, status, ratio in tickets.outcomes(store, WINDOW):
        if status not in ("queued", "infra_error"):
            reward = 1.0 if ratio and ratio < GAIN else MERELY_CORRECT * (status == "ok")
            rewards.setdefault(model, []).append(reward)

    def draw(model: str) -> float:
        earned = rewards.get(model, [])
        return chance.betavariate(1 + sum(earned), 1 + len(earned) - sum(earned))

    return max(models, key=draw)
