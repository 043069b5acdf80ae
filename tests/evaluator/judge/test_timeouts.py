"""What a timeout bounds, whose fault it is, and what others can do meanwhile."""

import contextlib
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from driving import SUM

from evolve.evaluator.ipc.channel import Channel
from evolve.evaluator.judge import timeouts
from evolve.evaluator.judge.gpu_lock import GpuLock
from evolve.evaluator.judge.timeouts import Limits, StepClock
from evolve.evaluator.judge.worker_handle import WorkerHandle
from evolve.evaluator.protocol import Fault, Job
from evolve.evaluator.sandbox import builds
from evolve.evaluator.sandbox.forkserver import Sandbox
from evolve.support.threads import spawn

HANGS_WHEN_TIMED = """import sys, time
def custom_kernel(data):
    if sys._getframe(1).f_locals["style"] == "timed":
        time.sleep(600)
    return data[0].sum()
"""
WAITS_AT_IMPORT = """import os, pathlib, time
cache = pathlib.Path(os.environ["TRITON_CACHE_DIR"]).parent
(cache / "importing").touch()
while not (cache / "go on").exists():
    time.sleep(0.05)
(cache / "importing").unlink()
"""


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def judge(request):
    return request.getfixturevalue(request.param)


def test_a_slow_kernel_passes_though_its_calls_add_up_to_more_than_the_timeout(cpu):
    result = cpu.evaluate(
        Job("import time\n" + SUM.replace("return", "time.sleep(0.1)\n    return"), timeout=1)
    )
    assert (result.status, result.reason) == ("ok", None) and result.checks * 0.1 > 1


def test_a_timed_call_that_hangs_is_stopped_long_before_the_timeout(judge):
    result = judge.evaluate(Job(HANGS_WHEN_TIMED, submission_rules=False))
    assert result.status == "timeout", result.reason
    assert timeouts.HANG_SECONDS <= float(result.reason.split()[3]) < 30


def test_others_can_time_while_a_program_sleeps_at_import(judge):
    job = spawn(lambda: judge.evaluate(Job(WAITS_AT_IMPORT + SUM, submission_rules=False)))
    while not (marks := list(builds.root().glob("*/*/importing"))):
        assert not job.done(), job.result()
        time.sleep(0.01)
    with contextlib.closing(GpuLock(judge.machine.uuid)) as other_job, other_job.exclusive():
        marks[0].with_name("go on").touch()
        time.sleep(0.3)
        assert marks[0].exists()  # The program is stopped, so it cannot disturb the other job.
    assert job.result().status == "ok", job.result().reason


def test_limits_follow_the_source_the_baseline_and_the_option():
    assert Limits.of(SUM, 30, None, baseline_us=90) == Limits(30, gpu_wait=5, timed_call=5)
    assert Limits.of("load_inline", 30, None, baseline_us=90) == Limits(430, gpu_wait=5, timed_call=5)
    assert Limits.of("torch.compile", 30, None, baseline_us=20_000) == Limits(180, gpu_wait=20, timed_call=20)
    assert Limits.of("load_inline", 30, 100, baseline_us=90) == Limits(100, gpu_wait=100, timed_call=25)


def scripted_worker(limits, **state):
    """A handle whose worker is the other end of a channel, which is returned with it."""
    near, far = Channel.pair()
    handle = WorkerHandle("", None, None, None, limits)
    vars(handle).update(state, _sandbox=SimpleNamespace(channel=near, cpu_usage=dict))
    return handle, far


@pytest.mark.parametrize(("slowest", "limit"), [(0, 0.1), (0.03, 0.3)])
def test_a_wait_for_the_gpu_is_limited_by_the_programs_earlier_calls(slowest, limit):
    handle, worker = scripted_worker(Limits(30, gpu_wait=0.1), _slowest_call_seconds=slowest)
    worker.send({"state": "waiting for the GPU"})
    with pytest.raises(Fault, match=f"not done after {limit} s"):
        handle._await_reply({"step": "call"}, "at size=1")


def test_a_timed_call_that_compiles_is_not_taken_for_a_hang():
    handle, worker = scripted_worker(Limits(30, timed_call=0.1))
    worker.send({"state": "compiling"})
    reply = spawn(lambda: handle._await_reply({"step": "call", "style": "timed"}, "at size=1"))
    time.sleep(0.4)
    worker.send({"state": "compiled"})
    worker.send({"us": 1})
    assert reply.result(10) == {"us": 1}


def test_the_calls_of_one_program_are_bounded_in_all():
    handle, worker = scripted_worker(Limits(60), _total_seconds=600)
    worker.send({})
    with pytest.raises(Fault, match="over 600 s in all") as fault:
        handle._await_reply({"step": "call"}, "at size=1")
    assert fault.value.status == "timeout"


@pytest.mark.parametrize(
    ("ran", "starved", "status", "stretch"),
    [(0, 0, "timeout", 1), (0.5, 0.5, "timeout", 2), (0.1, 0.9, "infra_error", 4), (2, 0.9, "timeout", 1)],
    ids=["asleep", "half a core", "starved", "starved by its own threads"],
)
def test_time_without_a_core_is_not_counted_and_too_much_is_the_machines_fault(
    monkeypatch, ran, starved, status, stretch
):
    now = [0.0]
    monkeypatch.setattr(timeouts, "time", SimpleNamespace(monotonic=lambda: now[-1]))
    channel = SimpleNamespace(poll=lambda seconds: now.append(now[-1] + seconds))
    sandbox = SimpleNamespace(channel=channel, cpu_usage=lambda: {1: (ran * now[-1], starved * now[-1])})
    with pytest.raises(Fault) as fault:
        StepClock(sandbox, 30, "at size=1").receive()
    assert (fault.value.status, now[-1]) == (status, pytest.approx(30 * stretch, abs=1))


def test_the_wait_for_a_core_is_measured():
    code = f"import os\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\nprint(flush=True)\n"
    code += "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\ninput()"
    spinners = [subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) for _ in range(3)]
    for spinner in spinners * 2:
        spinner.stdout.readline()
    usage = Sandbox(None, None, os.getpid()).cpu_usage()
    for spinner in spinners:
        spinner.communicate(b"\n")
    assert all(usage[spinner.pid][0] > 0.15 for spinner in spinners)
    assert sum(usage[spinner.pid][1] for spinner in spinners) > 0.2
