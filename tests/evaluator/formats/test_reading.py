"""From a user's files to a `Problem`."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from driving import ROOT
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evolve import Run
from evolve.evaluator import formats, tasks
from evolve.evaluator.protocol import Problem, UsageError

TASK = """\
files:
  - {name: submission.py, source: "@SUBMISSION@"}
  - {name: reference.py, source: reference.py}
  - {name: helpers.py, source: ../common.py}
lang: py
description: |
  Double {{ x }} in 5 µs.
tests:
  - {size: 3, seed: 1}
benchmarks:
  - {size: 64, seed: 2}
"""
REFERENCE = """\
import helpers

def generate_input(size, seed, option=None): ...
def ref_kernel(data): ...
check_implementation = helpers.check
raise SystemExit("the task's code ran")
"""
MODEL = "class Model: ...\ndef get_inputs(): ...\ndef get_init_inputs(): ...\nraise SystemExit('ran')\n"
PARSES = "val = int(val)\n"
EVENTS = "a.record()\n{}\nb.record()\nt = a.elapsed_time(b)\nspent = time.perf_counter_ns()\n"
CALL = "out = custom_kernel(data)"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(task=TASK, reference=REFERENCE, harness=None, at="set/double", file="task.yml", **saving):
    folder = Path(at)
    folder.mkdir(parents=True, exist_ok=True)
    if harness is not None:
        task = task.replace("lang:", "  - {name: eval.py, source: eval.py}\nlang:")
    files = {file: task, "reference.py": reference, "../common.py": "check = None\n", "eval.py": harness}
    for name, text in files.items():
        (folder / name).write_text(text or "", **{"encoding": "utf-8"} | saving)
    return at


def listing(name, gpus, deadline="null"):
    entry = f"directory: set/double, name: {name}, gpus: {gpus}, deadline: {deadline}"
    Path("set.yaml").write_text(f"problems:\n  - {{{entry}}}\n")


def refusal(text):
    with pytest.raises(UsageError) as caught:
        formats.find(text)
    return str(caught.value)


def test_a_folder_becomes_plain_data():
    problem = formats.find(write(TASK + "ranking_by: geom\ntest_timeout: 20\nranked_timeout: 90\n"))
    spec = {
        "description": "Double {{ x }} in 5 µs.",
        "tests": [{"size": 3, "seed": 1}],
        "benchmarks": [{"size": 64, "seed": 2}],
        "ranking_by": "geom",
        "timeout": 90.0,
        "gpus": [],
        "timing": "fill",
    }
    assert problem == Problem(
        "double", "gpu_mode", {"reference.py": REFERENCE, "helpers.py": "check = None\n"}, spec
    )
    assert Problem(**json.loads(json.dumps(asdict(problem)))) == problem
    released = Problem(problem.name, "gpu_mode", problem.files, spec | {"batched": False})
    assert released == problem, "an older run must still know its task"


def test_reading_imports_no_torch():
    Path("model.py").write_text("import torch\n" + MODEL)
    code = (
        "import sys; from evolve.evaluator import formats\n"
        "for text in sys.argv[1:]: \n"
        "    formats.require(problem := formats.find(text))\n"
        "    assert formats.get(problem.format).seeds(problem, 'h100')\n"
        "assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-c", code, write(), "model.py", "vectorsum"], env=environment, check=True
    )


@pytest.mark.parametrize(
    ("saving", "text"),
    [
        ({"newline": "\r\n"}, "set/double"),
        ({"encoding": "utf-8-sig"}, "set/double"),
        ({"encoding": "utf-16", "newline": "\r\n"}, "set/double"),
        ({"file": "task.yaml"}, "set/double/"),
        ({"file": "task.yaml"}, "set/double/task.yaml"),
        ({"at": "my [own] tasks/double"}, "my [own] tasks/double/"),
        ({}, "~/set/double/task.yml"),
        ({}, "set/double/../double/."),
    ],
)
def test_as_people_save_and_type_it(saving, text, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(**saving)
    assert formats.find(text) == formats.find(write(at="clean/double"))


def test_a_built_in_name_wins_unless_it_is_a_path():
    write(at="vectorsum")
    assert formats.find("vectorsum") == Problem("vectorsum")
    assert formats.find("./vectorsum").format == formats.find("vectorsum/").format == "gpu_mode"


def test_the_set_gives_the_name_and_the_gpus():
    write()
    Path("broken.yaml").write_text("double: [")
    listing('"fast\\n#!POPCORN gpu/../x"', "[H100, MI300]")
    problem = formats.find("set/double")
    assert (problem.name, problem.spec["gpus"]) == ("fast-POPCORN-gpu-..-x", ["H100", "MI300"])
    assert formats.find(write(at="other/double")).name == "double"
    listing("double", "[MI300, MI355X]")
    assert "AMD GPUs alone (MI300, MI355X)" in refusal("set/double")


def test_only_a_problem_that_a_set_lists_has_a_leaderboard():
    def leaderboard(device="cuda"):
        brief = formats.brief(formats.find("set/double"), torch.device(device))
        return brief.leaderboard, brief.gpus

    write(TASK + "gpus: [A100]\n")
    assert leaderboard() == (None, [])
    listing("double_v2", "[B200_Nebius]")
    assert leaderboard() == ("double_v2", ["B200_Nebius"])
    assert leaderboard("cpu")[0] is None
    listing("double_v2", "[]")
    assert leaderboard() == ("double_v2", ["A100"])


@pytest.mark.parametrize(
    ("written", "deadline"),
    [
        ('"2026-05-09"', "2026-05-09T00:00:00+00:00"),
        ("2026-05-09", "2026-05-09T00:00:00+00:00"),
        ('"2025-11-29 6:59"', "2025-11-29T06:59:00+00:00"),
        ("2025-11-29 06:59:30", "2025-11-29T06:59:30+00:00"),
        ('""', None),
        ("[soon]", None),
    ],
)
def test_the_set_gives_the_deadline(written, deadline):
    listing("double", "[H100]")
    undated = formats.find(write())
    listing("double", "[H100]", written)
    problem = formats.find("set/double")
    assert problem.deadline == deadline
    assert problem == undated, "a run must still know its task after the deadline has moved"


@pytest.mark.parametrize(
    ("harness", "timing"),
    [
        (EVENTS.format(CALL), "bare"),
        ("# clear_l2_cache()\n" + EVENTS.format(CALL), "bare"),
        ("clear_l2_cache()\n" + EVENTS.format(CALL), "fill"),
        ("clear_l2_cache()\n" + EVENTS.format(f"for data in many:\n    {CALL}"), "fill"),
        ("g = torch.cuda.CUDAGraph()\n" + EVENTS.format(CALL), "graph"),
        (f"t = time.perf_counter_ns()\n{CALL}\n", "wall"),
    ],
)
def test_the_harness_tells_the_timing(harness, timing):
    problem = formats.find(write(harness=harness))
    assert problem.spec["timing"] == timing
    assert problem.files["eval.py"] == harness


@pytest.mark.parametrize(
    ("harness", "written", "passed"),
    [
        (None, "False", False),
        (None, "1e-5", 1e-5),
        (None, "[1, 2]", [1, 2]),
        (PARSES + CALL, "False", "False"),
        (PARSES + CALL, '"12"', 12),
        (PARSES + CALL, "cauchy", "cauchy"),
        (PARSES + CALL + '\nif val == "false": ...', "false", "False"),
        (PARSES + CALL + '\nif val == "false": ...', '"false"', False),
        (PARSES + CALL + '\nif val.lower() == "false": ...', "false", False),
    ],
)
def test_a_value_arrives_as_the_harness_would_pass_it(harness, written, passed):
    problem = formats.find(write(TASK.replace("seed: 1", f"seed: 1, option: {written}"), harness=harness))
    value = problem.spec["tests"][0]["option"]
    assert value == passed and type(value) is type(passed)


BOMB = "a0: &a0 {k: v}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60))
BROKEN = [
    (TASK, "", "has no keys"),
    ("lang: py", "lang: cu", "`lang`: it is 'cu'"),
    ("lang: py", "multi_gpu: true", "`multi_gpu`: this problem needs several GPUs"),
    ("lang: py", "ranking_by: best", "`ranking_by`: it is 'best'. Use one of: last, mean, geom"),
    ("lang: py", "ranking-by: geom", "Did you mean `ranking_by`?"),
    ("lang: py", "test_timeout: 3 min", "`test_timeout`: it is '3 min'"),
    ("lang: py", "tests: []", "line 8: the key `tests` is given twice"),
    ("lang: py", "\tlang: py", "line 5"),
    ("lang: py", "lang: !!python/object/apply:os.getcwd []", "line 5: could not determine a constructor"),
    ("lang: py", "deadline: 2026-13-45", "month must be in"),
    ("lang: py", BOMB, "aliases expand"),
    ("lang: py", "loop: &a [*a]", "alias inside itself"),
    ("lang: py", "deep: " + "[" * 600, "nests too deeply"),
    ("  - {size: 64, seed: 2}", "", "`benchmarks`: it is missing"),
    ("{size: 64, seed: 2}", "64", "`benchmarks[0]`: it is 64"),
    ("  - {size: 64, seed: 2}\n", "  - {}\n" * 1001, "the limit is 1,000"),
    ("size: 64", "sise: 64", "`benchmarks[0]`: generate_input takes no `sise`"),
    ("size: 64, ", "", "`benchmarks[0]`: it has no `size`"),
    ("size: 64", "size:64", "'size:64' cannot name an argument"),
    ("size: 64", "size: 2026-01-01", "`benchmarks[0].size`"),
    ("size: 64", "size: .nan", "`benchmarks[0].size`"),
    ("seed: 2", "seed: two", "`benchmarks[0].seed`: it is 'two'"),
    ("name: helpers.py", "name: ../helpers.py", "`files[2].name`: it is '../helpers.py'"),
    ("name: helpers.py", "name: reference.py", "listed twice"),
    ("../common.py", "gone.py", "`files[2].source`: set/double/gone.py is missing"),
    ("../common.py", '"a\\0b"', "is missing"),
    ("../common.py", "..", "is not a plain file"),
    ("name: reference.py", "name: other.py", "`files`: it has no reference.py"),
]


@pytest.mark.parametrize(("old", "new", "cause"), BROKEN, ids=[cause for *_, cause in BROKEN])
def test_a_broken_task_file_is_named_with_the_key_and_the_cause(old, new, cause):
    message = refusal(write(TASK.replace(old, new)))
    assert message.startswith("set/double/task.yml") and cause in message


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(TASK)), st.integers(0, 30), st.text("[]{}:,-&*!|'\" \n\0a1", max_size=4))
def test_no_slip_in_a_task_file_gives_a_traceback(at, length, typed):
    try:
        problem = formats.find(write(TASK[:at] + typed + TASK[at + length :]))
    except UsageError as error:
        assert "set/double" in str(error)
    else:
        assert json.loads(json.dumps(problem.spec, allow_nan=False)) == problem.spec


def test_other_files_are_named_when_they_are_broken():
    assert "reference.py, line 3: " in refusal(write(reference=REFERENCE.replace("size,", "size")))
    assert "does not define ref_kernel" in refusal(write(reference=REFERENCE.replace("ref_kernel", "f")))
    assert "task.yml is over 262,144 bytes" in refusal(write(TASK + "#" * 300_000))
    assert "reference.py is over 1,048,576 bytes" in refusal(write(reference=REFERENCE + "#" * 2**20))
    assert "task.yml, line 7: this is not UTF-8" in refusal(write(encoding="latin-1"))
    assert "a harness of its own" in refusal(write(harness="submission.forward(x)\n"))
    Path("set/double/mine.py").touch()
    assert "it has no mine.py, which reference.py imports" in refusal(
        write(reference="import mine\n" + REFERENCE)
    )


def test_a_wrong_path_gets_a_hint():
    write()
    listing("double", "[]")
    Path("notes.txt").touch()
    assert "Did you mean vectorsum?" in refusal("vectorsun")
    assert "no file or folder 'set/triple'" in refusal("set/triple")
    assert "such as set/double" in refusal("set")
    assert "a set of problems" in refusal("set.yaml")
    assert "give the folder: set/double/" in refusal("set/double/reference.py")
    assert "is not a task" in refusal("notes.txt")
    assert "both a task.yml and a task.yaml" in refusal(write(file="task.yaml"))
    for text in ("", "~nobody_at_all/x", "x" * 5000, "a\0b"):
        assert "There is no" in refusal(text)


def test_a_missing_package_matters_only_where_the_task_runs():
    write(reference="try:\n    import absent_too\nexcept ImportError: ...\n" + REFERENCE)
    formats.require(formats.find("set/double"))
    Path("set/common.py").write_text("from absent_package.ops import check\n")
    problem = formats.find("set/double")
    assert formats.brief(problem, torch.device("cuda")).name == "double"
    with pytest.raises(UsageError, match=r"the package absent_package, which its \.\./common\.py, line 1,"):
        formats.load(problem, torch.device("cpu"))


def test_a_kernelbench_file():
    path = Path("7 my model (v2).py")
    path.write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    assert formats.find(str(path)) == Problem("7-my-model-v2", "kernelbench", {"reference.py": MODEL})
    path.write_text(MODEL.replace("get_init_inputs", "other"))
    assert "does not define get_init_inputs." in refusal(str(path))
    path.write_text("class ModelNew: ...\n")
    assert "it is a solution" in refusal(str(path))


def test_a_new_format_is_one_module_and_one_name(monkeypatch):
    class Functions(type(formats.get("built_in"))):
        task = f"{formats.__name__}.functions:build"

        def recognises(self, target):
            return ":" in target.text

        def read(self, target):
            return Problem(target.text.partition(":")[2], "functions")

        def seeds(self, problem, gpu):
            return {"the original": f"from ops import {problem.name}\n"}

    module = SimpleNamespace(FORMAT=Functions(), build=lambda _, device: tasks.load("vectorsum", device))
    monkeypatch.setitem(sys.modules, f"{formats.__name__}.functions", module)
    with monkeypatch.context() as patch:
        patch.setattr(formats, "NAMES", ("functions", *formats.NAMES))
        run = Run.create(task="ops:swiglu", gpu="h100", queue_only=True)
        assert run.folder.name.startswith("swiglu-h100") and "from ops import swiglu" in run.ask().prompt
    with pytest.raises(UsageError, match="cannot read tasks of the format 'functions'"):
        formats.load(Problem("swiglu", "functions"), torch.device("cpu"))


def test_the_prompt_names_the_entry_point_of_its_own_format():
    Path("model.py").write_text(MODEL)
    for task, own, other in [
        (write(), "custom_kernel(data)", "ModelNew"),
        ("model.py", "ModelNew", "custom_kernel"),
        ("vectorsum", "custom_kernel((x, out))", "ModelNew"),
    ]:
        prompt = Run.create(task=task, gpu="h100", queue_only=True).ask().prompt
        assert own in prompt.partition("\nRules:")[0] and other not in prompt
        assert ("except where the reference does" in prompt) == (task != "vectorsum")
