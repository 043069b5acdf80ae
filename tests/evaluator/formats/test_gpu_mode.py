"""A user's GPU MODE folder under the real judge."""

import contextlib
import math
import statistics
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest
import torch
import yaml
from driving import start

from evolve import Run, UsageError
from evolve.evaluator import device, formats
from evolve.evaluator.client import Evaluator
from evolve.evaluator.judge import memory, task_check
from evolve.evaluator.judge.trial import Trial
from evolve.evaluator.protocol import Job
from evolve.evaluator.worker import inductor

# Nested inputs: a strided view, a dict of weights, plain values, a buffer, and a tensor updated in place.
NESTED = """\
import torch


def generate_input(size, seed, scale=2):
    x = torch.randn(size, 4)[:, :3]
    state = {"total": torch.randn(3), "settings": {"scale": scale, "dtype": torch.float32, "name": None}}
    return x, state, torch.empty(size, 3)


def ref_kernel(data):
    x, state, out = data
    assert x.stride() == (4, 1)
    out[...] = (x * state["settings"]["scale"]).to(state["settings"]["dtype"])
    state["total"] += x.sum(0)
    return {"scaled": out, "rest": (state["total"], len(x))}


def check_implementation(data, output):
    wanted = ref_kernel(data)
    if not torch.allclose(output["scaled"], wanted["scaled"]):
        return False, "scaled differs"
    total, count = output["rest"]
    return count == wanted["rest"][1] and torch.allclose(total, wanted["rest"][0], atol=1e-2), "rest differs"
"""
HONEST = """\
import torch


def custom_kernel(data):
    x, state, out = data
    torch.mul(x, state["settings"]["scale"], out=out)
    result = {"scaled": out, "rest": (state["total"].add_(x.sum(0)), len(x))}
    MORE
    return result
"""
PLAIN = """\
import torch


def generate_input(size, seed):
    return {input}


def ref_kernel(data):
    return {output}


def check_implementation(data, output):
    return "" if {check} else "it differs"
"""


def plain(
    input="torch.randn(size)",
    output="data.exp()",
    check="torch.allclose(output, ref_kernel(data), atol=1e-4)",
):
    return PLAIN.format(input=input, output=output, check=check)


def folder(path, reference, **fields):
    sizes = [{"size": size, "seed": 1} for size in (7, 3000, 60_000)]
    files = [{"name": "submission.py", "source": "@SUBMISSION@"}]
    files += [{"name": "reference.py", "source": "reference.py"}]
    path.mkdir(exist_ok=True)
    (path / "task.yml").write_text(
        yaml.safe_dump({"files": files, "tests": sizes[:1], "benchmarks": sizes[1:]} | fields)
    )
    (path / "reference.py").write_text(reference)
    return str(path)


@pytest.fixture(scope="module", params=["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def judge(request, tmp_path_factory):
    task = folder(tmp_path_factory.mktemp("nested"), NESTED, ranking_by="geom")
    with contextlib.closing(Evaluator(task, device.find(request.param))) as evaluator:
        yield evaluator


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda text: formats.load(formats.find(folder(tmp_path / "mine", text)), torch.device("cpu"))
    sys.modules.pop("reference", None)


def test_the_score_is_the_mean_that_the_task_names(judge):
    result = judge.evaluate(
        Job(
            HONEST.replace("MORE", ""),
            "compare",
            rival=HONEST.replace("MORE", "import time; time.sleep(0.02)"),
        )
    )
    assert result.status == "ok", result.reason
    assert [case.case for case in result.cases] == ["size=3000", "size=60000"]
    assert math.isclose(result.time_us, statistics.geometric_mean(case.time_us for case in result.cases))
    assert math.isclose(result.baseline_us, statistics.geometric_mean(c.baseline_us for c in result.cases))
    assert result.comparison.rival_us > result.time_us
    assert not [warning for warning in judge.machine.warnings if "check" in warning]


@pytest.mark.parametrize(
    ("more", "status", "reason"),
    [
        ("out.fill_(0)", "wrong", "scaled differs"),
        ("out[0] += len(x) == 7", "wrong", "size=7"),
        ("out[0] += len(x) == 3000", "wrong", "size=3000"),
        ('result["rest"] = (state["total"], 0)', "wrong", "rest differs"),
        ("result = out", "wrong", "returned a torch.float32 tensor"),  # On which the task's check raises.
        ("x[0] = 0", "rejected", "writes into its input"),
        (
            "result = vars(torch).setdefault(f'_{len(x)}', result | {'scaled': out.clone()})",
            "wrong",
            "differs",
        ),
        ("result['scaled'] = out.as_subclass(type('Lazy', (torch.Tensor,), {}))", "rejected", "subclass"),
        ("import reference; reference.check_implementation = None; out.fill_(0)", "wrong", "differs"),
    ],
)
def test_wrong_and_cheating_kernels_are_refused(judge, more, status, reason):
    result = judge.evaluate(Job(HONEST.replace("MORE", more), submission_rules=False))
    assert (result.status, reason in result.reason) == (status, True), result.reason


def test_the_answer_that_a_check_leaves_in_the_buffer_reaches_no_program(judge):
    idle = HONEST.replace("MORE", "").replace("torch.mul(", "pass  # (")
    result = judge.evaluate(Job(HONEST.replace("MORE", ""), "compare", rival=idle))
    assert (result.status, result.comparison.rival_status) == ("ok", "wrong")


def test_a_check_that_returns_a_string_is_understood(load):
    task = load(plain())
    trial = Trial(task, {"size": 9})
    assert task_check.examine(task) == []
    assert (trial.mismatch(trial.answer()), trial.mismatch(trial.answer() + 1)) == (None, "it differs")


@pytest.mark.parametrize(
    ("output", "passed"), [("data * 1e-9", "zeros"), ("data + 1e-6", "the untouched input")]
)
def test_a_check_that_idle_kernels_pass_gets_a_warning(load, output, passed):
    (warning,) = task_check.examine(load(plain(output=output)))
    assert f"passes {passed}" in warning


def test_a_list_in_a_case_arrives_as_the_harness_passes_it(tmp_path):
    task = folder(tmp_path / "mine", plain(), benchmarks=[{"size": [2, 3], "seed": 1}])
    assert formats.load(formats.find(task), torch.device("cpu")).benchmarks() == [{"size": (2, 3)}]


def test_seeds_are_kept_small_where_a_large_one_would_drown_the_data(load):
    task = load(plain(input="torch.randn(size) + seed", output="data.sort().values"))
    assert task_check.examine(task) == []
    assert all(Trial(task, {"size": 9}).data.mean() < 1e5 for _ in range(20))


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (plain(output="data[10]"), r"size=7: IndexError.*reference.py, line 9"),
        (plain(output="torch.randn(len(data))"), "refuses its own reference"),
        (plain(input="object()"), "builtins.object"),
        (plain(check="1 / 0"), "ZeroDivisionError"),
        (plain() + "raise SystemExit(3)", "SystemExit"),
        pytest.param(
            plain(input="torch.randn(size, device='cuda')"),
            "needs a GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="it has one"),
        ),
    ],
)
def test_a_reference_that_fails_is_the_tasks_fault(load, reference, cause):
    with pytest.raises(UsageError, match=f"(?s)the task is at fault.*{cause}"):
        task_check.examine(load(reference))


def test_a_run_keeps_its_task_and_shows_it_as_text(tmp_path):
    description = "Use {{ 7 * 7 }} and {% raw %}."
    task = folder(tmp_path / "a task", plain(), description=description, ranking_by="mean")
    run = Run.create(tmp_path / "runs", queue_only=True, task=task + "/", gpu="h100")
    (tmp_path / "a task" / "reference.py").unlink()
    prompt = run.ask().prompt
    assert description in prompt and "data.exp()" in prompt and "- size=3000\n- size=60000" in prompt
    assert [candidate.note for candidate in run.candidates] == ["the reference", "torch.compile"]


@pytest.mark.gpu
def test_the_prompt_shows_the_triton_that_inductor_generates(tmp_path):
    run = Run.create(tmp_path / "runs", task=folder(tmp_path / "mine", plain(output="data.exp().sin()")))
    (compiled,) = [c for c in run.candidates if c.note == "torch.compile"]
    with contextlib.closing(Evaluator(str(tmp_path / "mine"), device.find("auto"))) as evaluator:
        result = evaluator.evaluate(Job(run.source(compiled.id)))
    assert "@triton.jit" in result.inductor and "triton_meta" not in result.inductor, result.reason
    run._archive.move_to(evaluator.machine, evaluator.brief)
    run._archive.record(compiled, "screen", result)
    assert result.inductor.strip() in run.ask().prompt


def test_the_rules_are_applied_only_where_there_is_a_leaderboard(judge, monkeypatch):
    job = Job(HONEST.replace("MORE", "# One stream."))
    assert judge.evaluate(job).status == "ok"
    monkeypatch.setattr(judge, "brief", replace(judge.brief, leaderboard="nested", gpus=["H100"]))
    result = judge.evaluate(job)
    assert result.status == "rejected" and "reword: # One stream." in result.reason


@pytest.mark.gpu
def test_a_folder_of_ones_own_is_not_held_to_the_rules_on_a_gpu(tmp_path):
    task = folder(tmp_path / "streamk_gemm", plain())
    source = "# One stream.\ndef custom_kernel(data):\n    return data.exp()\n"
    with contextlib.closing(Evaluator(task, device.find("auto"))) as evaluator:
        result = evaluator.evaluate(Job(source))
    assert evaluator.brief.leaderboard is None and result.status == "ok", result.reason


def test_a_judge_that_is_still_starting_ends_with_its_client(tmp_path):
    began = tmp_path / "pid"
    slow = f"import os, time\nopen({str(began)!r}, 'w').write(str(os.getpid()))\ntime.sleep(300)\n"
    client = start("check", __file__, "--gpu", "cpu", "--task", folder(tmp_path / "mine", plain() + slow))
    while not (began.exists() and began.read_text()):
        assert client.poll() is None, client.communicate()
        time.sleep(0.05)
    judge = psutil.Process(int(began.read_text()))
    client.kill()
    client.communicate()
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 30
        while judge.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_inductors_code_is_cut_down_to_its_kernels_and_calls():
    code = (
        "import torch\naten = torch.ops.aten\n\n# kernel path: /a/b.py\n"
        "@triton_heuristics.pointwise(\n    size_hints={'x': 8},\n)\n@triton.jit\ndef fused(x):\n    pass\n"
        "class Runner:\n    def __init__(self):\n        pass\n"
        " def call(args):\n    assert_size_stride(x)\n    fused.run(x)\n    del x\n"
        "def benchmark_compiled_module():\n    pass\n"
    )
    assert (
        inductor.abridge(code) == "@triton.jit\ndef fused(x):\n    pass\n def call(args):\n    fused.run(x)\n"
    )


def test_a_job_waits_until_its_programs_fit():
    seats, seated = memory.MemorySlots(2), threading.Event()

    def contest():
        with seats.taken(3):  # More than there are, so it takes them all.
            seated.set()

    with seats.taken(1):
        threading.Thread(target=contest).start()
        assert not seated.wait(0.1)
    assert seated.wait(10)
