"""The floor counts what a call must move and compute, and nothing that fusion could save."""

from dataclasses import replace

import pytest
import torch

from evolve.evaluator import device, tasks
from evolve.evaluator.judge import calibration, floor

X, WEIGHT, TABLE, CACHE = torch.ones(8, 16), torch.ones(32, 16), torch.ones(1000, 16), torch.ones(100, 16)
ROWS = torch.arange(8)


@pytest.mark.parametrize(
    ("call", "reads", "writes", "flops"),
    [
        (lambda: (X.relu() + X).exp_(), 512, 512, 0),
        (lambda: torch.nn.functional.linear(X, WEIGHT).sum(), 512 + 2048, 4, 2 * 8 * 16 * 32),
        (lambda: torch.mm(X, WEIGHT.T, out=CACHE[:16].view(8, 32)), 512 + 2048, 1024, 2 * 8 * 16 * 32),
        (lambda: TABLE[0] + TABLE[1], 128, 64, 0),
        (lambda: torch.nn.functional.embedding(ROWS, TABLE), 64 + 512, 512, 0),
        (lambda: CACHE[:8].copy_(X), 512, 512, 0),
        (lambda: CACHE.index_copy_(0, ROWS, X), 64 + 512, 512, 0),
        (lambda: torch.zeros_like(X), 0, 512, 0),
    ],
)
def test_work(call, reads, writes, flops):
    with floor.Work() as work:
        output = call()
    work.returned(output)
    assert (work.reads.total(), work.writes.total(), work.flops.total()) == (reads, writes, flops)


@pytest.mark.parametrize(
    ("rows", "keys", "is_causal", "pairs"),
    [(4, 6, False, 24), (4, 4, True, 10), (2, 5, True, 3), (5, 2, True, 9)],
)
def test_attention_counts_every_head_and_only_the_pairs_that_it_sees(rows, keys, is_causal, pairs):
    query, key = torch.ones(1, 6, rows, 8, requires_grad=True), torch.ones(1, 2, keys, 8)
    with floor.Work() as forward:
        out = torch.nn.functional.scaled_dot_product_attention(
            query, key, key, is_causal=is_causal, enable_gqa=True
        )
    with floor.Work() as backward:
        out.sum().backward()
    product = 2 * 6 * pairs * 8
    assert (forward.flops.total(), backward.flops.total()) == (2 * product, 5 * product)


def test_what_the_backward_pass_reads_again_is_counted():
    task = tasks.load("vectorsum", torch.device("cpu"))
    task.saved_for_backward = lambda _: [X, WEIGHT]
    assert floor.count_work(task, task.tests()[0]).bytes_read_again == 512 + 2048


def test_an_estimate_is_ranked_as_the_score_is_and_rejects_nothing(monkeypatch):
    monkeypatch.setattr(
        floor, "_flops_per_us", lambda *_: 1e4
    )  # Measured rates vary with the machine's load.
    monkeypatch.setattr(floor, "_core_rate", lambda: 1e5)
    task = tasks.load("conv2d", torch.device("cpu"))
    machine = calibration.calibrate(device.CPU, task)
    last = floor.estimate(task, machine).floor_us
    task.ranking = "geom"
    geometric = floor.estimate(task, machine).floor_us
    task.ranking = "mean"
    assert 0 < geometric < floor.estimate(task, machine).floor_us < last
    assert floor.estimate(task, machine).bound == "arithmetic"
    assert floor.estimate(task, replace(machine, read_bytes_per_us=1e-3)).bound == "memory"
    assert floor.estimate(task, replace(machine, launch_us=1e9)).bound == "launches"
    assert calibration.least_possible_us(machine, task.traffic(task.ranked()[-1])) == 0
