import gc
import importlib
import itertools
import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import kernelguard
import pytest
import torch

from benchmarks.accuracy import agreement, agreement_other_problems, problem_loading, promotion
from benchmarks.helpers import cli, programs, stopwatch
from benchmarks.helpers.footprint import Footprint
from benchmarks.helpers.harness import PROBLEM, Entry, Harness
from benchmarks.helpers.harness_runs import Outcome, Score
from benchmarks.kernels import built_in_tasks
from benchmarks.system import soak, throughput
from evolve.evaluator import device, rules
from evolve.evaluator.protocol import CaseTime, Result, UsageError
from evolve.programs import program

BENCHMARKS = programs.ROOT / "benchmarks"
SCRIPTS = sorted(path for path in BENCHMARKS.glob("*/*.py") if "def main(" in path.read_text())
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
    sizes = [int(line.removeprefix("size: ")) for line in open(sys.argv[2])]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        if not all(pool.map(right, sizes)):
            lines = ["benchmark.0.error: mismatch", "check: fail"]
        else:
            keys = ("mean", "std", "err", "runs") * (sys.argv[1] != "test")
            times = (f"benchmark.{i}.{key}: {size}" for i, size in enumerate(sizes) for key in keys)
            lines = ["count: 1", *times, "check: pass"]
        os.write(int(os.environ["POPCORN_FD"]), "\\n".join(lines).encode())
""",
}


def is_refused(source):
    """As `rules.violation` finds, without starting a process for each program."""
    report = kernelguard.analyze_code(source, compute_structural_hash=False)
    return report["should_filter"] or rules.BANNED in source.lower() or "cupy" in source


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_each_script_gives_help_and_is_in_the_readme(path, monkeypatch, capsys):
    script = importlib.import_module(f"benchmarks.{path.parent.name}.{path.stem}")
    monkeypatch.setattr(sys, "argv", [path.name, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        script.main()
    assert " ".join(script.__doc__.split()[:5]) in " ".join(capsys.readouterr().out.split())
    assert re.search(rf"(\| `|helpers\.){path.stem}\b", (BENCHMARKS / "README.md").read_text())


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
    time.sleep(0.1)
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


def test_other_problems_and_modes_share_a_wave(harness, tmp_path):
    other = shutil.copytree(harness.folder(PROBLEM), harness.folder(PROBLEM).with_name("other"))
    (other / "task.yml").write_text(PROBLEM_FILES["task.yml"].replace("7000", "20") + "ranking_by: geom")
    entries = [
        Entry("custom_kernel = sum", "pmpp_v2/other"),
        Entry("custom_kernel = sum", mode="benchmark", every_case=True),
        Entry("custom_kernel = len", checked=False),
    ]
    assert [each.cases for each in harness.outcomes(entries)] == [(0.005, 0.02), (0.005, 7.0), (7.0,)]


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
        [sys.executable, "-m", "benchmarks.search.record_knobs", *arguments], cwd=programs.ROOT, check=True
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
    assert not any(map(is_refused, sources))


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
    table = cli.Tables("CPU", tmp_path / "out.json")
    table.table("Title", "Reason")
    table.row("a |\nb")
    assert capsys.readouterr().out.endswith("| a \\| b |\n")
    assert json.loads((tmp_path / "out.json").read_text())["tables"][0]["rows"] == [{"Reason": "a |\nb"}]


@pytest.mark.parametrize(
    ("ranking", "ours_us", "agrees"),
    [
        ("geom", 20.5, True),
        ("geom", 25, False),
        ("mean", 25, True),
        ("last", 38.9, True),
        ("last", 38.7, False),
    ],
)
def test_a_score_is_compared_by_its_problems_ranking(ranking, ours_us, agrees, capsys):
    subject = agreement_other_problems.Subject(
        "p", Path("set/p"), ranking, "", [("benchmark", Outcome(cases=(10.0, 40.0)))]
    )
    ours = Result("ok", time_us=ours_us, cases=[CaseTime("a", 11, None, None), CaseTime("b", 40, None, None)])
    (table := cli.Tables("CPU", None)).table("Title", *"abcdefg")
    assert agreement_other_problems.compare(table, subject, ours) is agrees
    assert "| p | a | 11 | 10.00 | benchmark | +10.00 |" in capsys.readouterr().out


def test_problem_loading_goes_on_past_each_kind_of_failure(tmp_path, monkeypatch):
    model = """
import torch
class Model(torch.nn.Module):
    def forward(self, x): return {}
def get_inputs(): return [torch.rand(8)]
def get_init_inputs(): return []
"""
    (level := tmp_path / "KernelBench" / "level1").mkdir(parents=True)
    bodies = {
        "1_dies": "__import__('os')._exit(7)",
        "2_raises": "1 / 0",
        "3_idle": "x + 0",
        "4_good": "x * 3",
    }
    for name, body in bodies.items():
        (level / f"{name}.py").write_text(model.format(body))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(sys, "argv", ["", f"--kernelbench={tmp_path}", "--gpu=cpu", "--json=out.json"])
    problem_loading.main()
    (table,) = json.loads((tmp_path / "out.json").read_text())["tables"]
    dies, raises, idle = (row["Cause, or warnings"] for row in table["rows"])
    assert "status 7" in dies and "ZeroDivisionError" in raises and "untouched input" in idle
    assert "2 of 4 load, 1 of them with a warning" in table["notes"][0]


def test_a_program_in_two_columns_is_timed_once(harness, tmp_path, capsys):
    shutil.copytree(programs.ROOT / "tests/fixtures/format-1", tmp_path / "runs" / "one")
    archive = built_in_tasks.latest_runs(tmp_path / "runs")["vectorsum"]
    rows = built_in_tasks.rows(
        "vectorsum", archive.source(archive.leader()) + "# A comment.\n", archive, None
    )
    entries = {row.column: row.entry for row in rows}
    assert entries["torch"] == entries["Export"] != entries["Best library"]
    assert entries["Test mode"].source == entries["Export"].source

    same, outcomes = Entry("custom_kernel = sum"), defaultdict(list)
    rows = [built_in_tasks.Row("vectorsum", column, "", same) for column in ("Export", "torch")]
    built_in_tasks.run_rounds(cli.Tables("CPU", None), harness, rows, outcomes, rounds=3, deadline=0)
    assert len(outcomes[same]) == 1 and "1 of 3 rounds" in capsys.readouterr().out
    assert built_in_tasks.line(rows, outcomes, 3.5)[-4:] == [1, None, 0.5, "no export was tested"]


def test_the_soaks_programs_reach_the_judge():
    cycle = list(itertools.islice(soak.script(H100), 20))
    assert len({kind for kind, _, _ in cycle}) == 7
    assert not any(is_refused(source) for _, _, source in cycle)


def test_the_soak_names_growth_and_drift():
    rests = [Footprint(900 + 2 * step, 3, 20 + step % 2, 500) for step in range(4)]
    assert "GPU memory, MiB: +4; Processes: +0; Open files: +0" in soak.growth(rests)
    assert "+2.00%, which is not within" in soak.drift([100.0] * 8 + [102.0] * 2)
    assert "+0.50%, which is within" in soak.drift([100.0, 150.0, 100.5])


def test_an_orphan_is_still_counted():
    script = """
import subprocess
from benchmarks.helpers import footprint
footprint.adopt_orphans()
subprocess.run("sleep 9 >/dev/null &", shell=True)
(orphan,) = footprint.descendants()
print(footprint.measure(footprint.CPU).processes)
orphan.kill()
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=programs.ROOT) == b"1\n"
