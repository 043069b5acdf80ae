"""How times are put into words."""

import pytest
import synthetic

from evolve.cli import check
from evolve.proposers.agent import Study
from evolve.settings import Settings
from evolve.support.text import floor_gap, microseconds


@pytest.mark.parametrize(
    ("time_us", "error_us", "text"),
    [(74.4, 0.07, "74.40 ± 0.07 µs"), (1371.71, 0.31, "1,371.71 ± 0.31 µs"), (11599, 72.2, "11,599 ± 72 µs")],
)
def test_an_error_is_not_rounded_away(time_us, error_us, text):
    assert microseconds(time_us, error_us) == text


def test_a_time_under_the_floor_is_said_to_be_below_it(tmp_path):
    result = synthetic.timed(0.99 * synthetic.CARD.floor_us)
    archive = synthetic.empty(tmp_path / "run")
    archive.record(archive.add("custom_kernel = sum\n", "seed", "sum.py"), "screen", result)
    prompt = Study(archive, Settings(random_seed=0)).ask().prompt
    for text in (prompt, check._verdict(result, synthetic.CARD, synthetic.BRIEF)):
        assert "1.0% below the floor" in text


def test_a_time_far_above_the_floor_is_given_as_a_multiple():
    assert floor_gap(1234.0, 1.0) == "1,234 times the floor (an estimate)"
    assert floor_gap(3.0, 1.0) == "200.0% above the floor (an estimate)"


def test_check_names_a_repeated_launch_once():
    result = synthetic.timed(80, kernels=synthetic.timed(80).kernels * 16)
    assert check._verdict(result, synthetic.CARD, synthetic.BRIEF).count("38 registers") == 1
