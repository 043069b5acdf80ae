"""Which programs are called once more before a sample, so that their launch code is in the CPU's caches."""

import contextlib

import pytest

from evolve.evaluator import device
from evolve.evaluator.client import Evaluator
from evolve.evaluator.protocol import Job

pytestmark = pytest.mark.gpu

COLD_US = 500  # Under the millisecond that a late call hides.
NEGATE = f"""\
import time

seen = [0, 1]


def negate(x):
    if seen[-1] != seen[-2]:  # Warm only just after a repeated call.
        time.sleep({COLD_US / 1e6})
    seen.append(x[0].item())
    return -x

"""
MODEL = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return negate(x)


def get_inputs():
    return [torch.rand(1000)]


def get_init_inputs():
    return []
"""
REFERENCE = """\
import torch

ref_kernel = negate


def generate_input(size, seed):
    return torch.randn(size, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))


def check_implementation(data, output):
    return torch.equal(output, ref_kernel(data)), "differs"
"""
TASK_YML = """\
files: [{name: submission.py, source: "@SUBMISSION@"}, {name: reference.py, source: reference.py},
  {name: eval.py, source: eval.py}]
tests: [{size: 7, seed: 1}]
benchmarks: [{size: 60000, seed: 1}]
"""


def times(task, source):
    with contextlib.closing(Evaluator(str(task), device.find("auto"))) as judge:
        result = judge.evaluate(Job(source, "compare"))
    assert result.status == "ok", result.reason
    return result.baseline_us, result.time_us


@pytest.mark.parametrize(
    ("harness", "is_warm"),
    [("clear_l2_cache(); start.elapsed_time(end)", True), ("start.elapsed_time(end)", False)],
)
def test_a_leaderboard_warms_the_reference_and_behind_a_flush_the_program(tmp_path, harness, is_warm):
    (tmp_path / "task.yml").write_text(TASK_YML)
    (tmp_path / "eval.py").write_text(f"def main():\n    custom_kernel(data)\n    {harness}\n")
    (tmp_path / "reference.py").write_text(NEGATE + REFERENCE)
    baseline_us, time_us = times(tmp_path, NEGATE + "custom_kernel = negate\n")
    assert baseline_us < COLD_US / 2 and (time_us < COLD_US / 2) == is_warm


def test_kernelbench_warms_every_program(tmp_path):
    (task := tmp_path / "negate.py").write_text(NEGATE + MODEL)
    assert max(times(task, NEGATE + MODEL + "ModelNew = Model\n")) < COLD_US / 2
