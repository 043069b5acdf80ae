"""Compares rules for choosing the next prompt, at equal numbers of replies from a simulated model.

"ideas" is the search's own selection code. It and its rivals work on a real archive, and meet the same
landscapes. No model is asked and no kernel is run, so the figures hold only as far as the assumptions in
simulated_model.py do. A figure is the speed-up of the fastest program over the best seed, as a geometric mean
with its 95% interval. With several prompts at once, each batch is planned before any of its results is in.
"""

import contextlib
import itertools
import math
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, quantiles, stdev

from evolve.evaluator.protocol import Brief, Machine, UsageError
from evolve.search import selection
from evolve.search.archive import Archive
from evolve.storage.records import Candidate, Ticket
from evolve.storage.store import Store

from ..helpers import cli
from . import rival_rules
from .simulated_model import BASELINE_US, LANDSCAPES, Program, SimulatedModel, source

Rule = Callable[[Archive, random.Random], selection.Plan]
RULES: dict[str, Callable[[], Rule]] = {
    "islands": rival_rules.Islands,
    "best": rival_rules.AlwaysTheBest,
    "ideas": lambda: selection.plan,
}
REPLIES = (5, 10, 20, 50)


class Search:
    def __init__(self, folder: Path, model: SimulatedModel) -> None:
        self.archive, self.model = Archive(Store.create(folder)), model
        self.programs: dict[str, Program] = {}
        self.best_us = math.inf  # Without the noise of its timing.

    def gains(self, rule: Rule, replies: int, at_once: int, chance: random.Random) -> list[float]:
        """The logarithm of the speed-up after each reply."""
        archive, model, gains = self.archive, self.model, list[float]()
        with contextlib.closing(archive.store), archive.store.batch(), archive.store.transaction():
            machine = Machine("simulated", "", "", {}, floor_us=model.floor_us, baseline_us=BASELINE_US)
            archive.move_to(machine, Brief("simulated", "", "", "PyTorch", None))
            for seed in model.seeds():
                self._judge(seed)
            start_us = self.best_us
            while len(gains) < replies:
                for plan, ticket in [self._ask(rule, chance) for _ in range(at_once)]:
                    parent, other = self.programs[plan.parent.id], next(iter(plan.others), None)
                    child = model.reply(plan.operator, parent, self.programs[other.id] if other else None)
                    self._judge(child, plan.parent, ticket)
                    gains.append(math.log(start_us / self.best_us))
        return gains

    def _ask(self, rule: Rule, chance: random.Random) -> tuple[selection.Plan, Ticket]:
        store, plan = self.archive.store, rule(self.archive, chance)
        return plan, store.save(plan.ticket(store.next_number(Ticket), store.now(), prompt=""))

    def _judge(self, program: Program, parent: Candidate | None = None, ticket: Ticket | None = None) -> None:
        text = source(program, len(self.programs))
        candidate = self.archive.add(text, "llm" if ticket else "seed", "", parent, ticket)
        self.archive.record(candidate, "screen", self.model.result(program))
        self.programs[candidate.id] = program
        if program.error is None:
            self.best_us = min(self.best_us, self.model.time_us(program))


def simulate(rule: str, landscape: str, at_once: int, seed: int) -> list[float]:
    """The logarithm of the speed-up at each of `REPLIES`."""
    model, chance = SimulatedModel(LANDSCAPES[landscape], f"{landscape} {seed}"), random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        gains = Search(Path(folder), model).gains(RULES[rule](), max(REPLIES), at_once, chance)
    return [gains[count - 1] for count in REPLIES]


def interval(logs: Sequence[float]) -> str:
    """From one independent figure for each seed."""
    mean = math.exp(fmean(logs))
    return f"{mean:.3f} ± {mean * 1.96 * stdev(logs) / math.sqrt(len(logs)):.3f}"


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--seeds", type=cli.count, default=40, help="searches for each landscape and rule")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=cli.count, nargs="+", default=[1, 4], help="prompts in a batch")
    options = parser.parse_args()
    if options.seeds < 2:
        raise UsageError("An interval needs two searches. Give --seeds 2 or more.")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    gains = {key: simulate(*key) for key in itertools.product(RULES, LANDSCAPES, options.at_once, seeds)}
    tables = cli.Tables("a simulated model", options.json)

    def row(
        label: str,
        landscapes: Sequence[str] = tuple(LANDSCAPES),
        batches: Sequence[int] = options.at_once,
        replies: Sequence[int] = REPLIES,
    ) -> None:
        cases = list(itertools.product(landscapes, batches, map(REPLIES.index, replies)))
        means = {
            rule: [fmean(gains[rule, name, size, seed][at] for name, size, at in cases) for seed in seeds]
            for rule in RULES
        }
        leads = [[a - b for a, b in zip(means["ideas"], means[rule], strict=True)] for rule in rivals]
        tables.row(label, *map(interval, [*means.values(), *leads]))

    rivals = [rule for rule in RULES if rule != "ideas"]
    columns = *RULES, *(f"ideas over {rule}" for rule in rivals)
    tables.table("Over all landscapes", "Replies", *columns)
    for size, count in itertools.product(options.at_once, REPLIES):
        row(f"{count}, {size} at once", batches=[size], replies=[count])
    row("All")
    tables.table("Over all numbers of replies", "Landscape", *columns)
    for name in LANDSCAPES:
        row(name, landscapes=[name])
    tables.table("Single searches of 50 replies", "Rule", "10th percentile", "Median", "90th percentile")
    for rule in RULES:
        deciles = quantiles([math.exp(each[-1]) for key, each in gains.items() if key[0] == rule], n=10)
        tables.row(rule, *deciles[::4])


if __name__ == "__main__":
    cli.run(main)
