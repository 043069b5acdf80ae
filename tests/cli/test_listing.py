import csv
import io
from pathlib import Path

import pytest
import synthetic
from in_process import evolve

from evolve.evaluator.protocol import Problem, Result
from evolve.storage import other_baselines, suites


@pytest.fixture
def runs():
    """Twice and eight times as fast, too close, slower, never timed, and a task that could not be read."""
    for name, time_us in {"twice": 50, "eight": 12.5, "close": 99.9, "slower": 200, "waiting": None}.items():
        archive = synthetic.empty(Path("runs") / name)
        archive.describe(Problem(name))
        seed = archive.add("N = 1", "seed", "seed.py")
        if time_us:
            synthetic.confirm(archive, seed, time_us)
        if name in ("twice", "slower"):
            other_baselines.save(archive.store, 1, Result("ok", baseline_us=100, compiled_us=25))
    (suite := Path("runs/suite")).mkdir()
    broken = suites.Member(synthetic.FORMULA, error="@SUM(A1)\x1b[2J\nThe second line.")
    suites.save(suite, suites.Record([broken], {}, {}, "/", 0, 0.0))


def test_the_mean_is_over_every_row_and_says_what_counts_as_no_gain(runs):
    *table, _, mean, compiled = evolve("list").splitlines()
    assert len(table) == 7 and "\x1b" not in table[-1]
    assert mean == (
        f"Geometric mean: {16 ** (1 / 6):.3f}x over each task's baseline, for all 6 rows. Faster: 2. "
        "Counted as 1x: 1 too close to call, 1 slower, 2 with no result."
    )
    assert compiled == f"Against torch.compile: {(0.5 * 0.25) ** 0.5:.3f}x, over the 2 that have timed it."


def test_csv_has_the_same_mean_and_its_text_is_no_formula(runs):
    *rows, mean = csv.DictReader(io.StringIO(evolve("list", "--csv")))
    assert [float(row["counted_speedup"]) for row in rows] == [2, 8, 1, 1, 1, 1]
    assert float(rows[3]["speedup"]) == 0.5 and rows[4]["speedup"] == ""
    assert mean["name"] == "geometric mean" and float(mean["counted_speedup"]) == pytest.approx(16 ** (1 / 6))
    assert rows[-1]["task"].startswith("'=") and rows[-1]["note"].startswith("'@")


def test_a_repeated_task_is_pointed_out_and_an_empty_folder_has_only_the_titles():
    assert len(evolve("list", "--csv").splitlines()) == 1
    for name in "ab":
        synthetic.small(Path("runs") / name)
    assert "several runs counts once for each" in evolve("list")
