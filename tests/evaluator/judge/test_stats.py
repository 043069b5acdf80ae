import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evolve.evaluator.judge import evaluation, stats

GPU = stats.GPU
times = st.lists(st.floats(1, 1e6), min_size=1, max_size=80)


def rounds(chance, mean):
    """A confirmation's samples, with noise of 1% a sample and of 0.1% a process."""
    processes = [chance.gauss(mean, 0.001 * mean) for _ in range(GPU.rounds)]
    return [[chance.gauss(mu, 0.01 * mean) for _ in range(GPU.confirmed // GPU.rounds)] for mu in processes]


def verdicts(gain, trials):
    chance = random.Random(0)
    return [
        stats.compare(rounds(chance, 75 * (1 - gain)), rounds(chance, 75), GPU).verdict for _ in range(trials)
    ]


def test_noise_is_too_close_to_call():
    assert set(verdicts(0, 200)) == {"too_close"}


def test_one_percent_is_called_either_way():
    assert verdicts(0.01, 100).count("faster") >= 90
    assert verdicts(-0.01, 100).count("slower") >= 90


def test_one_lucky_process_does_not_win():
    assert stats.compare([[70.0] * 50, [75.0] * 50], [[75.0] * 50] * 2, GPU).verdict == "too_close"


def test_a_rare_stall_is_dropped_but_a_habit_counts():
    assert stats.estimate([75.0] * 99 + [5000.0], GPU).mean == 75
    assert stats.estimate([75.0] * 90 + [175.0] * 10, GPU).mean > 83


def test_the_interval_holds_the_true_mean_95_times_in_100():
    chance = random.Random(1)
    estimates = [stats.estimate([chance.gauss(75, 1) for _ in range(60)], GPU) for _ in range(1000)]
    assert sum(abs(e.mean - 75) < e.error for e in estimates) == pytest.approx(950, abs=25)


@pytest.mark.parametrize(
    ("policy", "processes", "samples", "noise", "luck"),
    [
        (GPU, 1, 3, 0.02, 0),
        (stats.CPU, 1, 3, 0.3, 0),  # So noisy that ordinary samples are taken for outliers.
        (GPU, 1, 60, 0.002, 0.001),
        (GPU, 2, 150, 0.01, 0.01),  # Processes differ by far more than the margin allows for.
        (stats.CPU, 3, 3, 0.1, 0.1),
    ],
)
def test_the_interval_covers_with_few_samples_and_lucky_processes(policy, processes, samples, noise, luck):
    chance, covered = random.Random(2), 0
    for _ in range(1000):
        means = [chance.gauss(1, luck) for _ in range(processes)]
        taken = [[chance.gauss(mean, noise) for _ in range(samples)] for mean in means]
        mean = stats.estimate([sample for part in taken for sample in part], policy).mean
        covered += abs(mean - 1) < stats.interval(taken, policy)
    assert 935 <= covered <= 990  # 950, less twice the standard error of 1,000 trials.


def test_a_baseline_that_stalls_gives_no_gain():
    ours, stalling = [[100.0] * 100] * 3, [[100.0, 4000.0] * 50] * 3
    assert stats.speed(ours, [stalling], stats.CPU) == "too_close"
    assert stats.speed(ours, [[[200.0] * 100] * 3, stalling], stats.CPU) == "too_close"
    assert stats.speed(stalling, [ours, stalling], stats.CPU) == "too_close"
    assert stats.speed([[50.0] * 100] * 3, [ours, stalling], stats.CPU) == "faster"


@given(times)
def test_an_estimate_lies_among_its_samples_in_any_order(samples):
    estimate = stats.estimate(samples, GPU)
    assert min(samples) * (1 - 1e-9) <= estimate.mean <= max(samples) * (1 + 1e-9)
    assert estimate == stats.estimate(samples[::-1], GPU)


@given(times, times)
def test_two_programs_are_never_each_faster(a, b):
    assert {stats.compare([a], [b], GPU).verdict, stats.compare([b], [a], GPU).verdict} != {"faster"}


def test_a_win_by_the_luck_of_three_processes_gets_more_rounds_on_busy_cores():
    def may_be_luck(rival_us, on_busy_cores=True):
        session = SimpleNamespace(on_busy_cores=on_busy_cores, context=SimpleNamespace(policy=stats.CPU))
        rounds = [[SimpleNamespace(times=[us] * 8, fault=None) for us in (100, each)] for each in rival_us]
        comparison = evaluation._against_rival(session, rounds)
        assert comparison.verdict == "faster"
        return evaluation._may_be_luck(session, rounds, comparison)

    assert may_be_luck([130, 400, 300])
    assert not may_be_luck([130, 400, 300], on_busy_cores=False)
    assert not may_be_luck([290, 330, 300])
    assert not may_be_luck([110, 110, 110, 110, 110, 400, 400, 400])
