import itertools
import json
import subprocess
import sys

import pytest
import torch

from benchmarks import agreement, programs, promotion, sheet, stopwatch, throughput
from benchmarks.harness import PROBLEM, Harness, Outcome, Score
from evolve import program
from evolve.evaluator import device, rules
from evolve.evaluator.protocol import Result, UsageError

H100 = device.Card("NVIDIA H100 80GB HBM3", "GPU-0")

# A problem with the official harness's shape: a spawned worker imports the submission.
PROBLEM_FILES = {
    "task.yml": """
files:
  - {name: submission.py, source: "@SUBMISSION@"}
  - {name: reference.py, source: reference.py}
  - {name: eval.py, source: ../eval.py}
tests: [{size: 3}]
benchmarks: [{size: 5}, {size: 7000}]
""",
    "reference.py": """
def generate_input(size): return list(range(size))
def ref_kernel(data): return sum(data)
def check_implementation(data, output): return output == sum(data)
""",
    "../eval.py": """
import multiprocessing, os, sys
import reference

def right(size):
    from submission import custom_kernel
    data = reference.generate_input(size)
    return reference.check_implementation(data, custom_kernel(data))

if __name__ == "__main__":
    size = int(open(sys.argv[2]).read().removeprefix("size: "))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        if not pool.apply(right, [size]):
            lines = ["benchmark.0.error: mismatch", "check: fail"]
        else:
            keys = ("mean", "std", "err", "runs") * (sys.argv[1] == "leaderboard")
            lines = ["count: 1", *(f"benchmark.0.{key}: {size}" for key in keys), "check: pass"]
        os.write(int(os.environ["POPCORN_FD"]), "\\n".join(lines).encode())
""",
}


@pytest.fixture
def harness(tmp_path):
    (folder := tmp_path / "problems" / PROBLEM).mkdir(parents=True)
    for name, text in PROBLEM_FILES.items():
        (folder / name).write_text(text)
    with Harness(tmp_path, device.CPU) as made:
        yield made


def test_harness_runs_take_turns_on_the_ranked_case(harness, tmp_path):
    log = tmp_path / "turns"
    source = f"""
import time
print("in", file=open({str(log)!r}, "a"), flush=True)
def custom_kernel(data):
    time.sleep(0.2)
    print("out", file=open({str(log)!r}, "a"), flush=True)
    return sum(data)
"""
    (score,) = harness.scores([source], repeats=4)
    assert log.read_text().split() == ["in", "out"] * 4
    assert score.means == [7.0] * 4


def test_a_failing_submission_costs_only_its_row(harness):
    sources = [
        "custom_kernel = len",
        "raise ValueError('no luck')",
        "raise OSError('nvcc is missing')",
        "import os; os.abort()",
        "custom_kernel = sum",
    ]
    assert [score.check for score in harness.scores(sources, 1, tested=sources[-1:])] == [
        "fails 1 of 1: mismatch",
        "fails 1 of 1: ValueError: no luck",
        "fails 1 of 1: OSError: nvcc is missing",
        "fails 1 of 1: it hung, or ended with no verdict",
        "passes; test passes",
    ]


def test_a_folder_that_is_no_checkout_is_named(tmp_path):
    with pytest.raises(UsageError, match="reference-kernels"):
        Harness(tmp_path, device.CPU)


def test_the_recording_is_in_grid_order_with_nulls_for_failures(tmp_path):
    (tmp_path / "mixed.py").write_text("""
FAULT = "none"  # knob: "none", "wrong", "import"
SPARE = 0  # knob: 0, 1
assert FAULT != "import"
def custom_kernel(data):
    return data[0].sum() * (2 if FAULT == "wrong" else 1)
""")
    arguments = [tmp_path / "mixed.py", "--gpu", "cpu", "--workers", "2", "--json", tmp_path / "knobs.json"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.record_knobs", *arguments], cwd=programs.ROOT, check=True
    )
    recorded = json.loads((tmp_path / "knobs.json").read_text())["seeds"]["mixed"]
    timed = zip(itertools.product(*recorded["knobs"].values()), recorded["times_us"], strict=True)
    assert [setting for setting, us in timed if us] == [("none", 0), ("none", 1)]


def test_extra_passes_read_more_and_keep_the_sum(tmp_path):
    counting = "def custom_kernel(data, read=[]):\n    read.append(len(data[0]))\n    return read\n"
    kernel = stopwatch.load(programs.with_passes(counting, 3.5), tmp_path)
    assert kernel((torch.ones(10), torch.empty(1))) == [10, 10, 10, 5]
    kernel = stopwatch.load(programs.with_passes(programs.seed("cpu_c"), 1.5), tmp_path)
    assert kernel((torch.ones(10), torch.empty(1))) == 10


def test_the_gpu_programs_fit_the_seeds_and_keep_the_rules():
    sources = [*agreement.kernels(H100).values(), promotion.twin(H100, 1500)]
    assert len({program.fingerprint(source) for source in sources}) == 11
    assert not any(map(rules.violation, sources))


def test_throughput_candidates_are_distinct_and_half_triton():
    sources = throughput.candidates(H100, 100)
    assert len({program.fingerprint(source) for source in sources}) == 100
    assert sum("import triton" in source for source in sources) == 50


@pytest.mark.parametrize(
    ("ours", "expected"), [(100.9, "within 1%"), (103.9, "within its spread"), (98.5, "no")]
)
def test_agreement(ours, expected):
    theirs = Score([Outcome(mean=mean, err=0.5) for mean in (100, 100, 103)])
    assert agreement.verdict(Result("ok", time_us=ours), theirs) == expected


def test_a_swap_in_the_order_is_named():
    assert agreement.order({"a": (1, 1), "b": (2, 3), "c": (3, 2)}).endswith("differs: b; c.")


def test_a_row_is_saved_at_once_and_stays_one_row(tmp_path, capsys):
    table = sheet.Sheet("CPU", tmp_path / "out.json")
    table.table("Title", "Reason")
    table.row("a |\nb")
    assert capsys.readouterr().out.endswith("| a \\| b |\n")
    assert json.loads((tmp_path / "out.json").read_text())["tables"][0]["rows"] == [{"Reason": "a |\nb"}]
