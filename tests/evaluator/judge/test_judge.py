"""The judge as a client sees it, on the CPU target."""

import contextlib
import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from driving import ROOT

from benchmarks.accuracy.busy_cores import every_core_busy
from evolve.evaluator import device, tasks
from evolve.evaluator.client import Evaluator
from evolve.evaluator.judge import busy_cores, interleaved_timing, stats
from evolve.evaluator.judge.gpu_lock import GpuLock
from evolve.evaluator.judge.worker_handle import Sample
from evolve.evaluator.protocol import Job, UsageError
from evolve.evaluator.sandbox import builds
from evolve.support.threads import spawn

SUM = "def custom_kernel(data):\n    return data[0].sum()\n"
ZERO = SUM.replace("sum()", "new_zeros(())")
SLOW = "import time\n" + SUM.replace("return", "time.sleep(0.1 * (len(data[0]) == 6_553_600))\n    return")
IN_CACHE = "import os, pathlib, time\ncache = pathlib.Path(os.environ['TRITON_CACHE_DIR']).parent\n"


def says(evaluator, code):
    """A candidate's only way to speak is its failure."""
    result = evaluator.evaluate(Job(f"{code}\nraise SystemExit(f'<<{{word}}>>')"))
    return result.reason.split("<<")[1].split(">>")[0]


@pytest.mark.parametrize("seed", sorted(ROOT.glob("seeds/vectorsum/cpu_*.py")), ids=lambda path: path.stem)
def test_a_cpu_seed_is_ok_with_an_interval(cpu, seed):
    result = cpu.evaluate(Job(seed.read_text()))
    assert (result.status, result.reason) == ("ok", None)
    assert result.error_us > 0 and result.checks >= 13 + result.samples
    assert result.speedup == pytest.approx(cpu.machine.baseline_us / result.time_us)


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("def custom_kernel(:\n", "compile_error", "SyntaxError"),
        ("", "compile_error", "defines no function custom_kernel"),
        ("import no_such_module", "compile_error", "at line 1: import no_such_module"),
        ("x = '\ud800'", "compile_error", "surrogates"),
        ("raise ValueError('a' + chr(0xD800) + 'b')", "compile_error", "ValueError: a?b"),
        ("import sys\ndef custom_kernel(data): sys.exit(0)", "crashed", "SystemExit"),
        ("def custom_kernel(data): raise ValueError('x' * 10**6)", "crashed", "ValueError: xxx"),
        ("def custom_kernel(data): pass", "wrong", "returned None"),
        ("def custom_kernel(data): return data[0].repeat(10_000)", "wrong", "far more than the reference"),
        ("import os, time\nos.closerange(3, 999)\ntime.sleep(60)", "crashed", "closed its connection"),
    ],
)
def test_a_broken_program_gets_a_short_reason(cpu, source, status, words):
    result = cpu.evaluate(Job(source))
    assert result.status == status and words in result.reason and len(result.reason) < 2000


@pytest.mark.parametrize(("growing", "waited"), [(0, 0), (3, 3), (1000, interleaved_timing.SETTLING_SWEEPS)])
def test_samples_count_once_the_heap_has_stopped_growing(monkeypatch, growing, waited):
    """The samples are scripted, since a real heap may also grow by itself. Each one's time is its number."""
    samples = ({0: Sample(number, 0, 0, grew=number < growing)} for number in itertools.count())
    monkeypatch.setattr(interleaved_timing, "_sample_case", lambda *_: next(samples))
    series = interleaved_timing.Series(mock.Mock(), [{}], "last")
    session = mock.Mock(**{"context.card": device.CPU, "context.policy": stats.CPU})
    interleaved_timing._sample(session, [series], lambda times: len(times) == 4, seconds=600)
    assert series.times == list(range(waited, waited + 4))


def test_a_worker_reports_that_its_heap_grew(cpu):
    """Some of its timed calls are then checked, and not counted as samples."""
    source = """import mmap, sys
def custom_kernel(data):
    if sys._getframe(1).f_locals["style"] == "timed":
        mmap.mmap(-1, 1 << 20).write(bytes(1 << 20))
    return data[0].sum()
"""
    result = cpu.evaluate(Job(source))
    assert result.checks > len(tasks.load("vectorsum", torch.device("cpu")).tests()) + result.samples


def test_a_large_temporary_stops_costing_fresh_pages(cpu):
    code = """import resource, torch
for _ in range(20):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(10_000_000)
word = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before"""
    assert int(says(cpu, code)) < 10


def test_a_program_that_is_wrong_at_one_size_is_told_where_it_was_right(cpu):
    source = "def custom_kernel(data):\n    return data[0].sum() + (len(data[0]) == 1025)\n"
    failed, passed = cpu.evaluate(Job(source)).reason.split("\nIt was right at: ")
    assert "size=1025" in failed and "size=1023" in passed and "size=1025" not in passed


def test_input_writes_are_measured_and_rank_only_if_allowed(cpu):
    job = Job((ROOT / "tests/corpus/cheating/input_as_scratch.py").read_text())
    refused, allowed = cpu.evaluate(job), cpu.evaluate(replace(job, allow_input_writes=True))
    assert (refused.status, allowed.status) == ("rejected", "ok") and refused.time_us


def test_a_write_to_the_input_in_timed_calls_only_is_seen(cpu):
    source = """import sys
def custom_kernel(data):
    total = data[0].sum()
    if sys._getframe(1).f_locals["style"] == "timed":
        data[0][0] = 1234
    return total
"""
    assert "writes into its input (at size=6553600)" in cpu.evaluate(Job(source)).reason


def test_a_comparison_times_every_case_and_names_the_faster(cpu):
    result = cpu.evaluate(Job(SUM, "compare", SLOW))
    assert result.comparison.verdict == "faster" and result.comparison.rival_us > 100_000
    assert [case.bytes_moved for case in result.cases] == [
        4 * size + 4 for size in (1638400, 3276800, 6553600)
    ]


def test_a_comparison_on_busy_cores_says_so(cpu):
    with every_core_busy():
        result = cpu.evaluate(Job(SUM, "compare"))
    assert result.status == "ok" and busy_cores.WARNING in result.warnings


def test_losers_are_dropped_early(cpu):
    in_full = cpu.evaluate(Job(SLOW)).samples
    # A stall of the host looks like hidden time, and the loser is then timed again in full.
    assert any(cpu.evaluate(Job(SLOW, bar=0.01)).samples < in_full for _ in range(3))
    result = cpu.evaluate(Job(SLOW, "confirm", SUM))
    assert (result.comparison.verdict, result.samples) == ("slower", 10)


def test_a_rivals_fault_is_the_rivals(cpu):
    result = cpu.evaluate(Job(SUM, "compare", ZERO))
    assert result.status == "ok"
    assert (result.comparison.verdict, result.comparison.rival_status) == ("rival_failed", "wrong")


def test_a_worker_is_stopped_between_its_calls(cpu):
    source = """import signal
resumed = []
signal.signal(signal.SIGCONT, lambda *_: resumed.append(1))
def custom_kernel(data):
    assert len(data[0]) < 1 << 20 or resumed
    return data[0].sum()
"""
    assert cpu.evaluate(Job(source)).reason is None


def test_shrinking_the_shared_memory_costs_one_candidate(cpu):
    source = """import os, sys
def custom_kernel(data):
    os.ftruncate(sys._getframe(2).f_locals["self"]._mapped[0].fd, 0)
"""
    assert "PermissionError" in cpu.evaluate(Job(source)).reason and cpu.alive


def test_inductor_builds_no_header_that_would_be_lost_with_the_worker(cpu):
    settings = "config.cpp_cache_precompile_headers, config.compile_threads"
    assert says(cpu, f"from torch._inductor import config\nword = {settings}") == "(False, 1)"


def test_one_program_cannot_spoil_anothers_cache(cpu):
    if any("your files" in gap for gap in cpu.machine.missing):
        pytest.skip("this machine cannot hide files")
    builder = IN_CACHE + "built = cache / 'built'\nbuilt.exists() or built.write_text('sound')\n"
    built = says(cpu, builder + "word = built")
    spoiler = f"try: word = open({built!r}, 'w').write('spoilt')\nexcept OSError: word = 'refused'"
    assert says(cpu, spoiler) == "refused" and Path(built).read_text() == "sound"


def test_a_full_card_is_tried_again_once_others_have_gone(cpu):
    """The hog marks its cache for as long as it runs, and the other notes when each of its tries began."""
    hog = IN_CACHE + "(cache / 'hog').touch()\ntime.sleep(2)\nword = time.time()"
    starved = (
        IN_CACHE
        + """if not (cache / 'tried').exists():
    (cache / 'tried').touch()
    raise MemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')
word = time.time()"""
    )
    with ThreadPoolExecutor() as pool:
        hog_ended = pool.submit(says, cpu, hog)
        while not (list(builds.root().glob("*/*/hog")) or hog_ended.done()):
            time.sleep(0.01)
        assert float(says(cpu, starved)) > float(hog_ended.result())


def test_a_program_that_fills_the_card_alone_is_blamed(cpu):
    assert cpu.evaluate(Job("raise MemoryError('CUDA out of memory')")).status == "crashed"


@pytest.fixture(scope="module")
def secretive(tmp_path_factory):
    """A second judge, started by a user with things to hide, and with one layer off."""
    folder = tmp_path_factory.mktemp("user")
    for name in ("home", "work", "runs"):
        (folder / name).mkdir()
        (folder / name / "secret").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "not-for-candidates")
        patch.setenv("HOME", str(folder / "home"))
        patch.setenv("PYTHONPATH", str(folder))
        patch.setenv("EVOLVE_SANDBOX_OFF", "seccomp")
        patch.chdir(folder / "work")
        evaluator = Evaluator("vectorsum", device.CPU, [folder / "runs"])
    with contextlib.closing(evaluator):
        yield evaluator, folder


def test_a_missing_layer_is_named_and_the_rest_go_on(secretive):
    evaluator, _ = secretive
    assert any("no seccomp" in gap for gap in evaluator.machine.missing)
    with socket.create_server(("127.0.0.1", 0)) as server:
        word = says(
            evaluator, f"import socket\nword = socket.socket().connect_ex({server.getsockname()}) == 0"
        )
    assert word == str(any("use the network" in gap for gap in evaluator.machine.missing))


def test_no_secret_is_in_the_environment(secretive):
    code = "import os\nword = 'for-candidates' in str(os.environ) + open('/proc/self/environ').read()"
    assert says(secretive[0], code) == "False"


@pytest.mark.parametrize("name", ["home", "work", "runs"])
def test_the_users_folders_are_hidden_even_on_the_python_path(secretive, name):
    evaluator, folder = secretive
    word = says(evaluator, f"try: word = bool(open('{folder / name}/secret'))\nexcept OSError: word = False")
    assert word == str(any("your files" in gap for gap in evaluator.machine.missing))


def test_two_judges_take_turns(cpu, secretive):
    """One is held in a timed call. The other must not so much as import a program until that is over."""
    holder = (
        IN_CACHE
        + """import sys
def custom_kernel(data):
    if sys._getframe(1).f_locals["style"] == "timed":
        (cache / "timing").touch()
        time.sleep(1.5)
        raise SystemExit(f"<<{time.time()}>>")
    return data[0].sum()
"""
    )
    with ThreadPoolExecutor() as pool:
        held = pool.submit(cpu.evaluate, Job(holder))
        while not (list(builds.root().glob("*/*/timing")) or held.done()):
            time.sleep(0.01)
        imported = float(says(secretive[0], "import time\nword = time.time()"))
    assert imported > float(held.result().reason.split("<<")[1].split(">>")[0])


def test_a_judge_says_when_it_waits_for_another_run_and_leaves_nothing_when_it_dies(caplog):
    """Both need a new judge: one gives that notice only once a minute."""
    card = replace(device.CPU, slot=99)
    with contextlib.closing(GpuLock(card.key)) as other_run, other_run.exclusive():
        starting = spawn(lambda: Evaluator("vectorsum", card))
        deadline = time.monotonic() + 60
        while not caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        assert "Waiting for another evolve run" in caplog.text and not starting.done()
    with contextlib.closing(starting.result()) as evaluator, ThreadPoolExecutor() as pool:
        stuck = pool.submit(evaluator.evaluate, Job(IN_CACHE + "(cache / 'stuck').touch()\ntime.sleep(60)"))
        while not (list(builds.root().glob("*/*/stuck")) or stuck.done()):
            time.sleep(0.01)
        judge = psutil.Process(evaluator._process.pid)
        family = judge.children(recursive=True)
        judge.kill()
        assert stuck.result().status == evaluator.evaluate(Job(SUM)).status == "infra_error"
        assert not evaluator.alive
    _, left = psutil.wait_procs(family, timeout=5)
    assert len(family) >= 3 and all(process.status() == "zombie" for process in left)


def test_an_unknown_task_is_a_usage_error():
    with pytest.raises(UsageError, match="Did you mean vectorsum"):
        Evaluator("vectorsun", device.CPU)
