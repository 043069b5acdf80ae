"""From a definition to a solution file and to an op, by the command."""

import contextlib
import json
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from definitions import INTO_BUFFERS, NORM, problem, rows, solution
from driving import fenced
from in_process import evolve
from judging import examined, refusal

from evolve import Run
from evolve.evaluator import formats
from evolve.evaluator.judge import stats
from evolve.evaluator.protocol import CaseTime, Machine, Result, UsageError
from evolve.export import export, sol_execbench_op
from evolve.export.solution import _as_one_file, _languages
from evolve.search.creation import read_program

# The reference is slow enough for any kernel to win. The seed is far slower at one workload than at the rest,
# and a screening leaves that one out.
SLOW = NORM | {
    "reference": "import time\n" + NORM["reference"].replace("eps):", "eps):\n    time.sleep(0.003)")
}
SEED = INTO_BUFFERS.replace("import torch", "import time, torch").replace(
    "calls.append(eps)", "calls.append(eps)\n    if len(x) == 4: time.sleep(0.03)"
)
COUNTS = range(1, 8)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("project")):
        task = problem(SLOW, [rows(count, eps=0.5 if count == 7 else 1e-6) for count in COUNTS])
        seed = solution({"a.py": SEED}, "a.py::fill")
        printed = evolve(
            "run", "--task", task, "--seed-file", seed, "--gpu", "cpu", "--no-compile", "--iterations", 0
        )
        shutil.move(task, "moved")
        notes = evolve("export"), evolve("export", "--as", "op")
        archive = Run()._archive
        first = archive.leader()
        ticket = json.loads(evolve("ask", "--json"))
        Path("reply.md").write_text(
            fenced(archive.source(first).replace("calls.append(eps)", "time.sleep(0.01)"))
        )
        evolve("tell", "--ticket", ticket["ticket"], "--reply", "reply.md")
        run = Run(None, folder / "runs")
    return SimpleNamespace(
        folder=folder, printed=printed, notes=notes, prompt=ticket["prompt"], archive=run._archive
    )


def test_the_solution_file_has_what_both_projects_ask_for(made):
    assert "-o fast_scaled_norm.json" in made.printed and "sol-execbench PROBLEM --solution" in made.notes[0]
    document = json.loads((made.folder / "fast_scaled_norm.json").read_text())
    assert (document["definition"], document["author"]) == ("scaled_norm", "evolve")
    assert document["spec"] == {
        "entry_point": "kernel.py::run",
        "dependencies": ["torch"],
        "destination_passing_style": True,
        "language": "python",
        "languages": ["pytorch"],
        "target_hardware": ["LOCAL"],
    }
    assert document["sources"] == [
        {"path": "kernel.py", "content": made.archive.source(made.archive.leader())}
    ]


def test_the_solution_file_reads_back_and_passes(made):
    found = formats.find(str(made.folder / "moved"))
    assert (
        refusal(examined(found), read_program(made.folder / "fast_scaled_norm.json", "file", found)) is None
    )


def test_a_confirmation_times_all_and_a_screening_is_scaled_by_the_leaders_times(made):
    archive, leader = made.archive, made.archive.leader()
    child = next(each for each in archive.store.where(type(leader), "origin", "agent"))
    confirmed, screened = archive.result(leader), archive.result(child)
    assert [case.case for case in confirmed.cases] == [f"rows={count}" for count in COUNTS]
    assert [case.case for case in screened.cases] == [f"rows={count}" for count in COUNTS if count != 4]

    def mean(cases):
        return stats.rank([case.time_us for case in cases], "geom")

    scale = confirmed.time_us / mean(case for case in confirmed.cases if case.case != "rows=4")
    assert screened.time_us == pytest.approx(scale * mean(screened.cases)) and scale > 1.1


def test_the_prompt_states_the_problem(made):
    for said in (
        "def run(x, norm_weight, eps, y, square)",
        "width = half * 2",
        "1e-06 or 0.5",
        "load_inline",
    ):
        assert said in made.prompt


@pytest.fixture(scope="module")
def op(made):
    return runpy.run_path(str(made.folder / "fast_scaled_norm.py"))["run"]


@pytest.mark.parametrize(
    ("count", "eps", "cause"),
    [
        (2, 1e-6, None),
        (7, 0.5, None),
        (7, 1e-6, "it was not verified at"),
        (2, 0.25, "the arguments other than tensors differ"),
        (4, 1e-6, "the original is faster"),
    ],
)
def test_the_op_runs_the_kernel_only_where_it_was_verified(op, count, eps, cause):
    x, weight, scope = torch.randn(count, 16), torch.rand(16), {}
    exec(NORM["reference"], scope)
    said = op.why_original(x, weight, eps=eps)
    assert said is None if cause is None else cause in said
    kernels = [module for name, module in sys.modules.items() if name.startswith("run_")]
    calls = [getattr(module, "calls", []) for module in kernels]
    before = sum(map(len, calls))
    for result in (op(x, weight, eps), op(x, weight, eps), op(x, eps=eps, norm_weight=weight)):
        assert type(result) is tuple
        torch.testing.assert_close(result, scope["run"](x, weight, eps))
    assert sum(map(len, calls)) - before == 3 * (cause is None)


def test_gradients_come_from_the_reference(op):
    x = torch.randn(2, 16, requires_grad=True)
    assert op.why_original(x, torch.ones(16), 1e-6) == "an input needs a gradient"
    torch.testing.assert_close(torch.autograd.grad(op(x, torch.ones(16), 1e-6)[1].sum(), x)[0], x / 8)


def test_the_op_needs_no_evolve(made):
    text = (made.folder / "fast_scaled_norm.py").read_text()
    assert "import evolve" not in text and "from evolve" not in text and "from ." not in text
    assert str(made.folder) not in text


APPEND = {
    "name": 'append """',
    "axes": {"n": {"type": "var"}},
    "inputs": {"cache": {"shape": ["n"], "dtype": "float32"}, "at": {"shape": None, "dtype": "int32"}},
    "outputs": {"total": {"shape": [], "dtype": "float32"}, "peak": {"shape": [], "dtype": "float32"}},
    "reference": "def run(cache, at):\n  cache[at] = 9\n  return dict(peak=cache.max(), total=cache.sum())",
}
APPENDING = """\
import torch

torch.set_float32_matmul_precision("medium")


def run(cache, at):
    cache[at] = 9
    return [cache.sum(), cache.new_tensor(-1.0)]
"""


def op_of_append(inputs, device="cpu"):
    """As if APPENDING had been confirmed. Its peak is wrong, which shows that it ran."""
    found = formats.find(problem(APPEND, [{"axes": {"n": 4}, "inputs": inputs}]))
    name = "CPU" if device == "cpu" else torch.cuda.get_device_name()
    archive = SimpleNamespace(
        problem=found,
        brief=examined(found, device).brief(),
        source=lambda _: APPENDING,
        timed_on=lambda _: Machine(device, name, "0", {}),
        reported=lambda _: Result("ok", time_us=1, baseline_us=9, cases=[CaseTime("n=4", 1, 9, None)]),
    )
    exec(sol_execbench_op.render(archive, None).text, scope := {})
    return scope["run"]


def test_the_op_writes_in_place_returns_the_references_form_and_keeps_torchs_flags():
    run, cache = op_of_append({"at": {"type": "scalar", "value": 1}}), torch.zeros(4)
    assert run(cache, 1) == {"total": 9, "peak": -1} and cache.tolist() == [0, 9, 0, 0]
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_scalar_that_is_drawn_at_random_gives_no_op(monkeypatch):
    monkeypatch.setitem(APPEND, "reference", APPEND["reference"].replace("[at]", "[at % 4]"))
    with pytest.raises(UsageError, match="give the scalar at no value"):
        op_of_append({})


@pytest.mark.gpu
def test_on_a_side_stream_the_reference_runs():
    run, cache = op_of_append({"at": {"type": "scalar", "value": 1}}, "cuda"), torch.zeros(4, device="cuda")
    assert run(cache, 1)["peak"] == -1
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert run(cache, 1)["peak"] == 9 and "side stream" in run.why_original(cache, 1)


def test_triton_and_an_annotated_tuple_are_exported_as_both_projects_need():
    definition = SimpleNamespace(inputs=NORM["inputs"], outputs=NORM["outputs"])
    source = "import triton.language as tl\n" + NORM["reference"].replace("eps):", "eps) -> 'tuple':")
    build, files = _as_one_file(source, definition)
    assert _languages(build, files) == {"language": "triton", "languages": ["triton"]}
    exec(files["kernel.py"].partition("\n")[2], scope := {})
    assert not build["destination_passing_style"] and not scope["run"].__annotations__


def test_another_format_has_no_solution_file(archive):
    with pytest.raises(UsageError, match="has no definition for a solution file"):
        export(archive, archive.add("x = 1", "seed", "a seed"), Path("a.json"), "solution")
