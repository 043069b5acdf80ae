import contextlib
import subprocess
import sys
import threading
import time

import pytest
from driving import ROOT

from evolve.evaluator import off_gpu
from evolve.evaluator.judge.gpu_lock import GpuLock
from evolve.evaluator.sandbox import builds

CARD = "test-gpu-lock"


def enters(kind):
    """Another thread asks for the lock. The event is set once it has had it."""
    entered = threading.Event()

    def enter():
        with contextlib.closing(GpuLock(CARD)) as other, getattr(other, kind)():
            entered.set()

    threading.Thread(target=enter, daemon=True).start()
    return entered


@pytest.fixture
def lock():
    with contextlib.closing(GpuLock(CARD)) as lock:
        yield lock


@pytest.mark.parametrize(
    ("held", "wanted"), [("exclusive", "exclusive"), ("exclusive", "shared"), ("shared", "exclusive")]
)
def test_timing_has_the_gpu_alone(lock, held, wanted):
    with getattr(lock, held)():
        assert not (entered := enters(wanted)).wait(0.2)
    assert entered.wait(10)


def test_a_starting_judge_lets_others_time_only_while_its_task_is_off_the_gpu(lock):
    with lock.exclusive():
        with off_gpu.released_by(lock.released), off_gpu.section():
            assert enters("exclusive").wait(10)
        with off_gpu.section():
            assert not (entered := enters("exclusive")).wait(0.2)
    assert entered.wait(10)


def test_many_prepare_at_once_and_one_that_compiles_is_in_no_ones_way(lock):
    with lock.shared():
        assert enters("shared").wait(10)
        with lock.released():
            assert enters("exclusive").wait(10)


def test_newcomers_queue_behind_one_that_waits_to_time(lock):
    with lock.shared():
        timer = enters("exclusive")
        time.sleep(0.3)
        assert not (newcomer := enters("shared")).wait(0.2)
    assert newcomer.wait(10) and timer.is_set()


def test_all_that_wait_to_time_go_before_any_newcomer(lock):
    order = []

    def enter(kind):
        with contextlib.closing(GpuLock(CARD)) as other, getattr(other, kind)():
            order.append(kind)
            time.sleep(0.02)

    threads = [threading.Thread(target=enter, args=[kind]) for kind in ["exclusive", "shared"] * 3]
    with lock.shared():
        for thread in threads:
            thread.start()
            time.sleep(0.1)
    for thread in threads:
        thread.join(10)
    assert order == ["exclusive"] * 3 + ["shared"] * 3


def test_a_lock_dies_with_its_process():
    code = "from evolve.evaluator.judge.gpu_lock import GpuLock\n"
    code += f"with GpuLock({CARD!r}).exclusive(): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, cwd=ROOT) as run:
        run.stdout.readline()
        assert not (entered := enters("exclusive")).wait(0.2)
        run.kill()
    assert entered.wait(10)


def test_a_build_lock_is_cleared_only_when_no_one_is_building():
    with builds.cache("load_inline", "tools") as folder:
        (lock := folder / "extensions/sum/lock").parent.mkdir(parents=True)
        lock.touch()
        (folder / "extensions/odd/lock").mkdir(parents=True)
        with builds.cache("load_inline", "tools"):
            assert lock.exists()
    with builds.cache("load_inline", "tools") as again:
        assert again == folder and not lock.exists()


def test_quick_builds_push_out_only_each_other(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(builds, "KEPT", 4)
    with builds.cache("load_inline", "tools") as slow:
        pass
    with builds.cache("in use", "tools") as in_use:
        for number in range(20):
            with builds.cache(str(number), "tools"):
                pass
        assert slow.exists() and in_use.exists() and len(list(in_use.parent.iterdir())) <= 6


def test_an_urgent_job_passes_one_that_waits_to_time(lock):
    with lock.shared():
        timer = enters("exclusive")
        time.sleep(0.3)
        with contextlib.closing(GpuLock(CARD, urgent=True)) as urgent, urgent.shared():
            assert not timer.is_set()
    assert timer.wait(10)
