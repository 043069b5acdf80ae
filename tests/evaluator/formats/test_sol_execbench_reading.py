"""Reading definitions, workloads, stored inputs and solution files."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from definitions import INTO_BUFFERS, NORM, PAGED, problem, rows, solution, stored_table, trace_set, write
from driving import ROOT
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from in_process import evolve
from judging import examined, refusal

from evolve.evaluator import formats
from evolve.evaluator.formats.base import Target
from evolve.evaluator.formats.sol_execbench import FORMAT, solutions
from evolve.evaluator.formats.sol_execbench.spec import Spec
from evolve.evaluator.protocol import UsageError
from evolve.search.creation import read_program

GONE = object()


def changed(document, key, value):
    *path, last = key.split(".")
    inner = result = copy.deepcopy(document)
    for step in path:
        inner = inner[step]
    inner.pop(last) if value is GONE else inner.update({last: value})
    return result


def refused(task):
    with pytest.raises(UsageError) as error:
        formats.find(task)
    return str(error.value)


def test_workloads_are_resolved_sorted_and_told_apart():
    spec = Spec.of(formats.find(problem(workloads=[rows(9), rows(2), rows(9, eps=0.5)])))
    assert spec.cases == [{"rows": 2}, {"rows": 9, "workload line": 1}, {"rows": 9, "workload line": 3}]
    assert spec.workloads[0].axes == {"rows": 2, "half": 8, "width": 16} and spec.project == "SOL-ExecBench"


def test_a_definition_in_a_trace_set_takes_only_its_own_traces():
    task = trace_set(NORM, [rows(4)])
    with Path("set/workloads/kind/scaled_norm.jsonl").open("a") as file:
        print(json.dumps({"definition": "another", "workload": {"axes": {"n": 1}, "inputs": {}}}), file=file)
    spec = Spec.of(formats.find(task))
    assert (spec.cases, spec.project) == ([{"rows": 4}], "FlashInfer-Bench")


@pytest.mark.parametrize("typed", ["my problem/", "~/my problem", "my problem/definition.json"])
def test_as_people_save_and_type_it(typed, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    clean = formats.find(problem(workloads=[rows(2), rows(3)]))
    for file in Path(problem(workloads=[rows(2), rows(3)], folder="my problem")).iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n \r\n")
    assert formats.find(typed) == clean


def test_reading_imports_no_torch():
    task = trace_set(PAGED, [stored_table([1, 2], "blob/a.safetensors")])
    script = f"import sys, evolve.evaluator.formats as f; f.find({task!r}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], env={"PYTHONPATH": ROOT}) == b"False\n"


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("axes", GONE, "at the top level: object missing required field `axes`"),
        ("axes.half.value", -1, "at axes.half.value: expected `int` >= 0"),
        ("axes.half.value", GONE, "at axes.half: an axis of the type const needs the key `value`"),
        ("axes.rows.type", "variable", "at axes.rows.type: invalid enum value 'variable'"),
        ("axes.width.expression", "halve * 2", "at axes.width.expression: halve is no constant"),
        ("axes.width.expression", "half.real", "at axes.width.expression: it may hold only numbers"),
        ("axes.width.expression", "half *", "at axes.width.expression: it is not an expression"),
        ("inputs.x.dtype", "float", "at inputs.x: the dtype 'float' is none of float64"),
        ("inputs.x.shape", ["rows", "wide"], "at inputs.x.shape: there is no axis 'wide'"),
        ("inputs.x.shape", ["rows", 16], "at inputs.x.shape[1]: expected `str`, got `int`"),
        ("outputs.y.dtype", "float4_e2m1", "at outputs.y.dtype: torch cannot compare float4"),
        ("outputs.x", NORM["inputs"]["x"], "at outputs.x: an input has this name too"),
        ("outputs.a); import os", NORM["inputs"]["x"], "a Python parameter cannot have this name"),
        ("reference", "def run(:", "at reference, line 1:"),
        ("reference", "def forward(x): ...", "at reference: it defines no function `run`"),
        ("reference", "def run(norm_weight, x, eps): ...", "at inputs: `run` takes (norm_weight, x, eps)"),
        ("custom_inputs_entrypoint", "make", "the reference defines no function 'make'"),
        ("description", "\ud800", "has an escape"),
        ("op_type", "sampling", "is a sampling problem"),
    ],
)
def test_a_broken_definition_names_the_file_the_key_and_the_cause(key, value, said):
    message = refused(problem(changed(NORM, key, value)))
    assert message.startswith("problem/definition.json") and said in message


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("axes.rows", GONE, "at axes: the variable axis rows has no size"),
        ("axes.rows", 1.5, "at axes.rows: expected `int`"),
        ("inputs.eps.value", GONE, "at inputs.eps: an input of the type scalar needs the key `value`"),
        ("inputs.epsilon", {"type": "random"}, "at inputs.epsilon: the definition has no such input"),
        ("inputs.x", {"type": "custom"}, "the definition has no custom_inputs_entrypoint"),
        ("tolerance", {"max_atol": "tight"}, "at tolerance.max_atol: expected `float`"),
    ],
)
def test_a_broken_workload_names_its_line(key, value, said):
    message = refused(problem(workloads=[rows(1), changed(rows(2), key, value)]))
    assert message.startswith("problem/workload.jsonl, line 2") and said in message


@pytest.mark.parametrize("expression", ["rows / 2", "1 // (rows - 3)", "9 ** 9 ** 9 ** rows", "1 - rows"])
def test_a_derived_axis_has_to_be_a_size(expression):
    assert "is not a whole number" in refused(problem(changed(NORM, "axes.width.expression", expression)))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.sampled_from(["definition.json", "workload.jsonl"]),
    st.integers(0, 600),
    st.text('"[{}]:,-1e x', max_size=3),
)
def test_no_slip_gives_a_traceback(name, at, typed):
    text = (file := Path(problem(), name)).read_text()
    file.write_text(text[: at % len(text)] + typed + text[at % len(text) + 2 :])
    try:
        assert formats.find("problem").format == "sol_execbench"
    except UsageError as error:
        assert "problem/" in str(error)


def test_the_line_that_is_suggested_for_missing_workloads_loads():
    task = write("set/definitions/kind/scaled_norm.json", NORM)
    message, line = refused(task).split("\n")
    assert str(Path("set/workloads/kind/scaled_norm.jsonl").absolute()) in message
    write("set/workloads/kind/scaled_norm.jsonl", json.loads(line))
    assert Spec.of(formats.find(task)).project == "FlashInfer-Bench"


def test_too_many_workloads_are_refused():
    assert "over 500 workloads" in refused(problem(workloads=[rows(1)] * 501))


def test_a_solution_is_no_task():
    assert "is a solution" in refused(file := solution({"a.py": "run = 1"}, "a.py::run"))
    assert not FORMAT.is_task(Target(file)) and FORMAT.is_task(Target(f"{problem()}/definition.json"))


def test_stored_inputs_are_copied_into_the_problem(monkeypatch):
    listed = [stored_table([8, 0, 3], "./blob/a.safetensors"), stored_table([5], "blob/b.safetensors")]
    found = formats.find(trace_set(PAGED, listed))
    Path("set/blob").rename("elsewhere")
    task = examined(found)
    assert [task.generate(case, 1)["inputs"][1].tolist() for case in task.ranked()] == [[5], [8, 0, 3]]

    message = refused(path := "set/definitions/kind/paged_sum.json")
    assert "line 1, at inputs.table: the data file ./blob/a.safetensors is missing (2 of 2 are)" in message
    monkeypatch.setenv("FLASHINFER_TRACE_DIR", "elsewhere")
    assert formats.find(path) == found


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: data[:-1], "is cut short"),
        (lambda data: data.replace(b"I32", b"I64"), "holds I64[2], and the definition asks for I32[2]"),
        (lambda data: data.replace(b"pages", b"other"), "has no tensor 'pages'"),
        (lambda data: b"version https://git-lfs", "git lfs pull"),
        (lambda data: b"\xff" * 64, "is not a safetensors file"),
    ],
)
def test_a_damaged_data_file_is_named(damage, said):
    task = trace_set(PAGED, [stored_table([1, 2], "a.safetensors")])
    (file := Path("set/a.safetensors")).write_bytes(damage(file.read_bytes()))
    assert "a.safetensors" in (message := refused(task)) and said in message


FP4 = (
    NORM["reference"] + "\ndef product(a):\n    return torch._scaled_mm(a.view(torch.float4_e2m1fn_x2), a)\n"
)


@pytest.mark.parametrize(
    ("reference", "count", "gpu", "said"),
    [
        (FP4, 1, "h100", "needs a Blackwell GPU"),
        (FP4.replace("float4_e2m1fn_x2", "float8_e4m3fn"), 1, "a100", "needs a GPU with FP8"),
        (NORM["reference"], 1 << 40, "h100", "The workload on line 1 of scaled_norm has tensors of"),
    ],
)
def test_what_the_machine_lacks_is_said_before_there_is_a_run(reference, count, gpu, said):
    task = problem(NORM | {"reference": reference}, [rows(count)])
    assert said in evolve("run", "--task", task, "--gpu", gpu, "--queue-only", status=2)
    assert not Path("runs").exists()


def test_blackwell_takes_a_block_scaled_problem():
    evolve("run", "--task", problem(NORM | {"reference": FP4}), "--gpu", "b200", "--queue-only")
    assert "rows=3" in evolve("ask")


def test_check_names_a_missing_package_and_a_missing_gpu():
    file = solution({"a.py": INTO_BUFFERS}, "a.py::fill")
    for reference, said in (
        ("import not_installed\n" + FP4, "needs the package not_installed"),
        (FP4, "Blackwell"),
    ):
        task = problem(NORM | {"reference": reference})
        assert said in evolve("check", file, "--task", task, "--gpu", "cpu", status=2)


RETURNING = {"destination_passing_style": False}
HELPER_CALLED_RUN = NORM["reference"] + "\ndef main(*inputs):\n    return run(*inputs)\n"


@pytest.mark.parametrize(
    ("files", "entry_point", "spec"),
    [
        ({"a.py": NORM["reference"]}, "a.py::run", RETURNING),
        ({"a.py": INTO_BUFFERS}, "a.py::fill", {}),
        ({"a.py": INTO_BUFFERS + "\ndef run(*all):\n    fill(*all)\n"}, "a.py::run", {}),
        ({"a.py": HELPER_CALLED_RUN}, "a.py::main", RETURNING),
        (
            {"m.py": "from norm_parts import fill", "norm_parts.py": INTO_BUFFERS + "'''\\'''\\n'''"},
            "m.py::fill",
            {},
        ),
        ({"src/m.py": "from .parts import fill", "src/parts.py": INTO_BUFFERS}, "src/m.py::fill", {}),
    ],
)
def test_each_form_of_solution_becomes_a_program_that_passes(files, entry_point, spec, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    found = formats.find(problem())
    program = read_program(Path(solution(files, entry_point, **spec)), "file", found)
    assert refusal(examined(found), program) is None


def test_a_source_with_no_content_is_read_from_beside_the_solution():
    Path("a.py").write_text(NORM["reference"])
    file = Path(solution({"a.py": ""}, "a.py::run", **RETURNING))
    assert read_program(file, "file", formats.find(problem())) == NORM["reference"]


def test_edited_files_can_be_unpacked_unless_the_rest_was_edited_too():
    found, files = formats.find(problem()), {"main.cpp": 'puts("a\\n");\n', "k.cu": "// 128 threads\n"}
    program = read_program(Path(solution(files, "main.cpp::run", languages=["cuda_cpp"])), "file", found)
    definition = Spec.of(found).definition
    spec, unpacked = solutions.unpacked(program.replace("128 threads", "256 threads"), definition)
    assert (spec["binding"], unpacked) == ("torch", files | {"k.cu": "// 256 threads\n"})
    for old, new in (("_entry(x,", "_entry(2 * x,"), ("['cuda_cpp']", "{1}")):
        assert solutions.unpacked(program.replace(old, new), definition) is None


@pytest.mark.parametrize(
    ("files", "entry_point", "spec", "said"),
    [
        ({"a.py": "1"}, "b.py::run", {}, "at spec.entry_point"),
        ({"a.py": "1"}, "a.py::run()", {}, "at spec.entry_point"),
        ({"../a.py": "1"}, "../a.py::run", {}, "at sources[0].path: it is not a file inside"),
        ({"a.cu": "1"}, "a.cu::run", {"languages": [], "language": "cuda"}, "this has tvm-ffi"),
        ({}, "a.py::run", {}, "at sources: expected `array` of length >= 1"),
    ],
)
def test_a_broken_solution_is_named(files, entry_point, spec, said):
    with pytest.raises(UsageError) as error:
        read_program(Path(solution(files, entry_point, **spec)), "file", formats.find(problem()))
    assert str(error.value).startswith("solution.json") and said in str(error.value)


def test_a_solution_for_another_definition_is_refused():
    found = formats.find(problem(NORM | {"name": "other"}))
    with pytest.raises(UsageError, match="it solves scaled_norm, and the task is other"):
        read_program(Path(solution({"a.py": "1"}, "a.py::run")), "file", found)


def test_another_format_takes_no_solution():
    with pytest.raises(UsageError, match="vectorsum takes no solution file"):
        read_program(Path(solution({"a.py": "1"}, "a.py::run")), "file", formats.find("vectorsum"))


def test_a_scalar_keeps_its_type_and_may_be_infinite():
    listed = [rows(1, eps=True), rows(2, eps=2), rows(3, eps=2.0), rows(4, eps=torch.inf)]
    evolve("run", "--task", problem(workloads=listed), "--gpu", "h100", "--queue-only")
    assert "a Python scalar, True or 2 or 2.0 or inf" in evolve("ask")
