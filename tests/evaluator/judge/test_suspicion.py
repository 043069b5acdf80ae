"""A busy host does not make an honest program a cheat, and does not let a cheat pass."""

import contextlib
import itertools
import random
from types import SimpleNamespace

import pytest

from evolve.evaluator import device
from evolve.evaluator.judge import interleaved_timing, stats
from evolve.evaluator.judge.worker_handle import Sample
from evolve.evaluator.protocol import Fault, Machine


class Scripted:
    """A worker that reports 100 µs for each timed call."""

    def __init__(self, source, late_us=(100,), overhead_us=(900,)):
        self.source, self._late, self._overhead = (
            source,
            itertools.cycle(late_us),
            itertools.cycle(overhead_us),
        )

    def call(self, trial, style, audit=True):
        if style == "late":
            return Sample(next(self._late), 20, 2000)
        return Sample(100, 20, next(self._overhead))


@pytest.mark.parametrize(
    ("program", "baseline", "verdict", "pauses"),
    [
        ({"late_us": [200] * 12 + [100]}, {}, "ok", 0),
        ({"late_us": [200] * 40 + [100] * 99}, {}, "ok", 1),
        ({"late_us": [200]}, {}, "rejected", 2),
        ({"late_us": [170, 300, 400]}, {}, "infra_error", 2),
        ({"overhead_us": [1300] * 40 + [900] * 99}, {}, "ok", 1),
        ({"overhead_us": [1300]}, {}, "rejected", 2),
        ({"overhead_us": [1300]}, {"overhead_us": [900, 1500]}, "infra_error", 2),
        ({"overhead_us": [3000]}, {"overhead_us": [900, 1500]}, "rejected", 0),
    ],
)
def test_verdict(monkeypatch, program, baseline, verdict, pauses):
    slept = []
    monkeypatch.setattr(random, "SystemRandom", lambda: random.Random(0))  # It decides the number of samples.
    monkeypatch.setattr(interleaved_timing.time, "sleep", slept.append)
    monkeypatch.setattr(device, "health", lambda card, thorough: device.Health())
    task = SimpleNamespace(ranking="last", ranked=lambda: [{}], traffic=lambda case: None)
    context = SimpleNamespace(card="a GPU", task=task, overhead_us=900, workers=(), policy=stats.GPU)
    context.machine = Machine("h100", "H100", "0", {})
    session = SimpleNamespace(context=context, trial=lambda case: None, baselines=lambda: ["baseline"])
    session.lock = SimpleNamespace(exclusive=contextlib.nullcontext)
    workers = [Scripted("program", **program), Scripted("baseline", **baseline)]
    try:
        ours, theirs = interleaved_timing.run(session, workers, [{}], lambda times: len(times) >= 8, 60)
        hidden = interleaved_timing.hidden_us(session, ours, theirs.overhead_us)
        found = "rejected" if hidden or interleaved_timing.implausible(session, ours) else "ok"
    except Fault as fault:
        found = fault.status
    assert (found, sum(map(bool, slept))) == (verdict, pauses)
