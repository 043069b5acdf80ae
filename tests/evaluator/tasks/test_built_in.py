"""What holds for every built-in task. A new file in `evaluator/tasks` is covered with no change here."""

import contextlib
import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from evolve import Run
from evolve.evaluator import device, rules, tasks
from evolve.evaluator.client import Evaluator
from evolve.evaluator.judge.trial import Trial
from evolve.evaluator.protocol import Job
from evolve.search.creation import built_in_seeds

GPU_SEEDS = [path for name in tasks.names() for path in built_in_seeds(name, "h100")]
every_task = pytest.mark.parametrize("name", tasks.names())


def on_cpu(name):
    return tasks.load(name, torch.device("cpu"))


def faults(judge, name, gpu):
    """Each seed that the judge does not pass, with the reason."""
    seeds = built_in_seeds(name, gpu)
    assert seeds
    results = {path.name: judge.evaluate(Job(path.read_text())) for path in seeds}
    return {seed: (result.status, result.reason) for seed, result in results.items() if result.status != "ok"}


@every_task
def test_the_baseline_and_the_cpu_seeds_are_right_at_every_case(name, tmp_path):
    """By the judge's own comparison, but in this process: a judge for each task would take a minute."""
    task = on_cpu(name)
    (baseline := tmp_path / "baseline.py").write_text(task.baseline)
    with torch.backends.cudnn.flags():  # Restores the flags that conv2d's baseline sets.
        programs = [baseline, *built_in_seeds(name, "cpu")]
        kernels = {path.name: runpy.run_path(str(path))["custom_kernel"] for path in programs}
    assert len(kernels) > 1
    for case in [*task.tests(), *task.benchmarks()]:
        trial = Trial(task, case)
        for program, kernel in kernels.items():
            data = [x.clone() for x in trial.data]
            for index in task.outputs:
                data[index].view(torch.uint8).fill_(0xFF)
            assert trial.mismatch(kernel(tuple(data))) is None, (program, case)
            assert all(torch.equal(x, trial.data[i]) for i, x in enumerate(data) if i not in task.outputs)


def test_cpu_seeds_pass_the_judge(cpu):
    assert not faults(cpu, "vectorsum", "cpu")
    with contextlib.closing(Evaluator("matmul", device.CPU)) as judge:  # Two inputs, in float16.
        assert not faults(judge, "matmul", "cpu")


@pytest.mark.gpu
@every_task
def test_gpu_seeds_pass_the_judge(name):
    card = device.find("auto")
    with contextlib.closing(Evaluator(name, card)) as judge:
        assert not faults(judge, name, card.short_name)


@every_task
def test_the_seed_decides_the_input(name):
    task = on_cpu(name)
    first, again, other = (task.generate(task.tests()[0], 2**63 - step)[0] for step in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@every_task
def test_one_wrong_element_is_refused(name):
    task = on_cpu(name)
    for case in task.tests():
        data = task.generate(case, 1)
        expected = task.reference(data)
        assert task.mismatch(case, data, expected.clone(), expected) is None
        for at in (0, expected.numel() // 2, -1):
            value = expected.flatten()[at].nan_to_num(0, 0, 0).item()
            errors = (1 + abs(value) / 100, torch.nan) if expected.is_floating_point() else (1, -1)
            for error in errors:
                output = expected.clone()
                output.view(-1)[at] = value + error
                assert task.mismatch(case, data, output, expected), (case, at, error)


@pytest.mark.parametrize("name", ["vectoradd", "matmul"])
def test_one_step_of_float16_is_refused(name):
    task = on_cpu(name)
    data = task.generate(case := task.tests()[0], 1)
    expected = task.reference(data)
    output = expected.clone()
    output.view(torch.int16)[3, 5] += 1
    assert "[3, 5]" in task.mismatch(case, data, output, expected)


def test_conv2d_gives_submissions_a_context_that_turns_tf32_off(monkeypatch):
    monkeypatch.setattr(
        torch.backends.cudnn, "allow_tf32", True
    )  # A seed that another test ran turns it off.
    exec(on_cpu("conv2d").files()["utils.py"], utils := {})
    with utils["DeterministicContext"]():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_the_gpu_seeds_obey_the_submission_rules():
    submissions = [rules.as_submitted(p.read_text(), f"{p.parent.name}_v2", "h100") for p in GPU_SEEDS]
    with ThreadPoolExecutor(2) as pool:
        violations = dict(zip(GPU_SEEDS, pool.map(rules.violation, submissions), strict=True))
    assert violations and violations == dict.fromkeys(GPU_SEEDS)


@every_task
def test_every_known_gpu_gets_a_seed_and_the_h100_gets_them_all(name):
    assert all(built_in_seeds(name, gpu) for gpu in device.CAPABILITIES)
    assert built_in_seeds(name, "h100") == built_in_seeds(name, "unheard-of")


@pytest.mark.parametrize(
    ("task", "gpu", "left_out"),
    [
        ("matmul", "a100", {"cuda_wgmma", "triton_persistent"}),
        ("matmul", "b200", {"cuda_wgmma"}),
        ("matmul", "RTX 5090", {"cuda_wgmma", "triton_persistent"}),
        ("vectoradd", "l4", {"cuda_bulk"}),
        ("vectoradd", "rtx5090", set()),
    ],
)
def test_a_seed_is_left_out_on_a_gpu_that_it_is_not_for(task, gpu, left_out):
    assert {path.stem for path in {*built_in_seeds(task, "h100")} - {*built_in_seeds(task, gpu)}} == left_out


@pytest.mark.parametrize(
    ("gpu", "advice"), [("h1000", "Did you mean --gpu h100?"), ("radeon", "Names are like"), ("H100", None)]
)
def test_a_run_is_queued_for_an_unknown_gpu_with_a_warning(tmp_path, caplog, gpu, advice):
    Run.create(tmp_path, queue_only=True, task="vectorsum", gpu=gpu, name="queued")
    assert (tmp_path / "queued").is_dir()
    assert advice in caplog.text if advice else not caplog.text


def test_the_list_has_every_task_and_needs_no_torch():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from evolve.cli.tasks import list_tasks\n"
        "list_tasks(as_json=True); list_tasks()"
    )
    document, *table = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    listed = json.loads(document)
    assert [task["name"] for task in listed] == tasks.names()
    for task, row in zip(listed, table[1:], strict=False):
        assert task["gpu_seeds"] and task["cpu_seeds"]
        assert row.startswith(task["name"]) and on_cpu(task["name"]).leaderboard in row
