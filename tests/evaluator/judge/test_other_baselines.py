"""`torch.compile` beside the baseline. The task replaces it, since the real one takes half a minute."""

import contextlib
from dataclasses import replace

import pytest

from evolve.evaluator import device
from evolve.evaluator.client import Evaluator
from evolve.evaluator.protocol import Job, Problem

MODEL = """\
import time, torch

torch.compile = lambda forward, **_: lambda self, x: time.sleep(0.02) or forward(self, x) + 1

class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x

def get_inputs():
    return [torch.randn(64)]

def get_init_inputs():
    return []
"""


def test_it_is_timed_once_even_if_the_check_refuses_its_output():
    problem = Problem("double", "kernelbench", {"reference.py": MODEL})
    job = Job(f"{MODEL}\nModelNew = Model\n", with_compiled=True)
    with contextlib.closing(Evaluator(problem, replace(device.CPU, slot=8))) as judge:
        assert judge.evaluate(replace(job, source="ModelNew = None")).compiled_us is None
        first, second = judge.evaluate(job), judge.evaluate(job)
    assert first.status == "ok" and first.compiled_us > first.baseline_us and first.tf32_us is None
    assert second.compiled_us == pytest.approx(first.compiled_us, rel=1e-9)
    assert "torch.compile is timed, but the task's check refuses its output" in first.warnings[-1]
