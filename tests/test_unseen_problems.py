"""The parts of the benchmark on KernelBench-Verified that need neither a GPU nor that project."""

import random

import pytest
import synthetic

from benchmarks.helpers.verified_harness import Measurement
from benchmarks.kernels import unseen_problems
from evolve.evaluator.protocol import Brief, Problem


def test_one_generator_draws_from_the_levels_in_order_and_by_number(tmp_path):
    chance, expected = random.Random(14), []
    for level, count in ((1, 100), (2, 100), (3, 50)):
        (folder := tmp_path / f"KernelBench/level{level}").mkdir(parents=True)
        for number in range(1, count + 1):
            (folder / f"{number}_problem.py").touch()
        expected += [f"{level}/{number}" for number in chance.sample(range(1, count + 1), 6)]
    assert unseen_problems.draw(tmp_path) == expected


def test_a_problem_gets_the_export_of_its_latest_run(tmp_path):
    paths = {f"1/{number}": tmp_path / f"{number}.py" for number in (1, 2)}
    for number, path in enumerate(paths.values()):
        path.write_text(f"PROBLEM = {number}\n")
    for name in ("earlier", "later"):
        archive = synthetic.empty(tmp_path / "runs" / name)
        with archive.store.transaction():
            archive.describe(Problem("p", "kernelbench", {"reference.py": "PROBLEM = 0\n"}))
            archive.describe(Brief("p", "", "", "eager", None, "kernelbench"))
        synthetic.confirm(archive, archive.add(f"class ModelNew: {name} = 1\n", "seed", name), 80)
    entries = unseen_problems.export_all(paths, tmp_path / "runs", tmp_path)
    assert "later" in entries["1/1"].export.read_text() and entries["1/2"].export is None


def test_a_problem_without_a_right_export_counts_as_eager():
    gain, failure = Measurement(800, 400, 100), Measurement(100, 25)
    assert unseen_problems.speedups(failure) == pytest.approx((1, 0.25))
    summary = unseen_problems.summary([gain, failure, Measurement()])
    assert "1 of 3" in summary and "2.000x over eager, and 1.000x over" in summary and "not time 1" in summary
