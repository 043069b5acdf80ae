"""The seeds, the confirmation and NVIDIA's tools, on a card."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from driving import ROOT

from evolve.evaluator import device
from evolve.evaluator.inlining import inline
from evolve.evaluator.protocol import Job

pytestmark = pytest.mark.gpu

FOLDER = ROOT / "seeds" / "vectorsum"
SEEDS = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.py")) if "cpu" not in path.stem}
TORCH_SUM = "def custom_kernel(data):\n    return data[0].sum()\n"
SUMS_TWICE = "def custom_kernel(data):\n    return (data[0].sum() + data[0].sum()) / 2\n"
READS_PAST_THE_END = """
import triton
import triton.language as tl

@triton.jit
def peek(x, out, n):
    tl.store(out, tl.load(x + n))

def custom_kernel(data):
    x, out = data
    peek[(1,)](x, out, len(x))
    return x.sum()
"""
ALIAS = "from cuda.bindings.driver import cuLaunchKernel as go\n"
# The wait follows the launch and is over before the kernel is, so it adds nothing to the score.
DAWDLES = SEEDS["cuda_collector"].replace(
    "    return out[0]",
    "    until = time.perf_counter() + 30e-6\n    while time.perf_counter() < until: pass\n    return out[0]",
)
JOBS = {
    "tie": Job(SEEDS["cuda_collector"], "confirm", "import time\n" + DAWDLES, submission_rules=False),
    "sanitize": Job(SEEDS["cuda_atomic"], "sanitize"),
    "sanitize planted": Job(READS_PAST_THE_END, "sanitize"),
    "profile": Job(SEEDS["cuda_atomic"], "profile"),
    "screen planted": Job(READS_PAST_THE_END, submission_rules=False),
    "confirm": Job(SEEDS["cuda_atomic"], "confirm", SUMS_TWICE, submission_rules=False),
    "aliased": Job(
        ALIAS + inline(SEEDS["cuda_atomic"], current_stream=False).replace("driver.cuLaunchKernel", "go")
    ),
    "device times": Job(SUMS_TWICE, device_times=True, submission_rules=False),
    "loser": Job(TORCH_SUM, bar=0.5, submission_rules=False),
} | {name: Job(source, assembly=True, submission_rules=False) for name, source in SEEDS.items()}


@pytest.fixture(scope="module")
def results(gpu):
    with ThreadPoolExecutor(10) as pool:
        return dict(zip(JOBS, pool.map(gpu.evaluate, JOBS.values()), strict=True))


def ok(result):
    print(f"{result.time_us} µs, host {result.host_us}, {result.seconds:.1f} s, {result.warnings}")
    if result.status != "ok":
        pytest.fail(f"{result.status}: {result.reason}", pytrace=False)
    return result


@pytest.mark.parametrize("name", SEEDS)
def test_seed_is_ok_and_described(gpu, results, name):
    result = ok(results[name])
    assert result.time_us > 0.95 * gpu.machine.floor_us
    assert result.kernels and all(kernel.registers and kernel.occupancy for kernel in result.kernels)
    assert [".entry" in part["ptx"] for part in result.assembly].count(True) >= 1


def test_a_confirmation_takes_300_fresh_seeds_and_times_every_case(results):
    result = ok(results["confirm"])
    assert (result.comparison.verdict, result.samples, len(result.cases)) == ("faster", 300, 6)


def test_a_tie_goes_to_the_cheaper_launch(results):
    comparison = ok(results["tie"]).comparison
    assert comparison.wins_tie == (comparison.verdict == "too_close" and comparison.gain > -0.003)
    assert abs(comparison.gain) < 0.02


def test_a_launch_is_seen_under_another_name(results):
    assert [kernel.name for kernel in ok(results["aliased"]).kernels] == ["sum_tiles"]


def test_the_profiler_gives_the_share_of_each_library_kernel(results):
    result = ok(results["device times"])
    name, us = result.device_times[0]
    assert "reduce" in name and 0.7 * result.time_us < us < 1.2 * result.time_us


def test_a_clear_loser_gets_few_samples(results):
    assert ok(results["loser"]).samples < 20


@pytest.mark.skipif(not device.find_tool("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_passes_a_sound_kernel(results):
    result = ok(results["sanitize"])
    assert not result.warnings and result.checks


@pytest.mark.skipif(not device.find_tool("compute-sanitizer"), reason="needs compute-sanitizer")
def test_the_sanitizer_finds_a_read_that_changes_no_answer(results):
    ok(results["screen planted"])
    result = results["sanitize planted"]
    assert "Invalid __global__ read" in (result.reason or ""), (result.reason, result.warnings)
    assert result.status == "wrong"


@pytest.mark.skipif(not device.find_tool("ncu"), reason="needs ncu")
def test_the_profile_has_counters(results):
    result = ok(results["profile"])
    assert "sum_tiles: bytes read from DRAM" in result.counters, (result.counters, result.warnings)
