from evolve.evaluator.judge.verdict import launch_bound
from evolve.evaluator.protocol import CaseTime

CASES = [CaseTime("B=1", 5, 9, None), CaseTime("B=128", 320, 560, None), CaseTime("B=4096", 800, 1100, None)]


def test_a_gain_over_a_baseline_that_is_slow_to_launch_names_the_sizes():
    (warning,) = launch_bound(CASES, [60, 490, 490], hidden_us=85)
    assert warning.startswith("at B=128, the baseline's launches take CPU time")
    assert launch_bound(CASES[1:2], [490], hidden_us=85)[0].startswith("the baseline's")


def test_there_is_no_such_warning_where_the_flush_hides_the_launch_or_on_a_cpu():
    assert launch_bound(CASES, [60, 80, 80], hidden_us=85) == []
    assert launch_bound(CASES, [9, 560, 1100], hidden_us=None) == []
