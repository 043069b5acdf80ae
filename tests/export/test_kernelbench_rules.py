"""KernelBench's own rules, at export and in a prompt."""

from pathlib import Path

import pytest
import synthetic
from driving import SUM, saved

from evolve import Run
from evolve.evaluator.protocol import Problem, Result
from evolve.export import export
from evolve.proposers.agent import Study
from evolve.settings import Settings

TRITON = "@triton.jit\ndef kernel(x):\n    tl.load(x)\n"
CUDA = 'SOURCE = "__global__ void kernel() {}"\n'
PROBLEM = (
    "class Model:\n    def forward(self, x):\n        return x.long()\ndef get_inputs():\n    return [{}]\n"
)


@pytest.fixture
def kernelbench(archive):
    archive.move_to(synthetic.CARD, synthetic.replace(synthetic.BRIEF, format="kernelbench"))
    return archive


def notes(archive, source, inputs="torch.rand(3)", **spec):
    archive.describe(Problem("p", "kernelbench", {"reference.py": PROBLEM.format(inputs)}, spec))
    archive.record(archive.add(source, "seed", ""), "confirm", synthetic.timed(80, True))
    return "\n".join(export(archive, archive.leader(), Path("out.py")).notes)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (TRITON + "passes = 2  # try: pass\n", None),
        (CUDA + "load_inline(SOURCE)\n", None),
        (CUDA + "nvrtc.nvrtcCompileProgram(SOURCE)\n", "NVRTC does not count"),
        (TRITON + '"""The forward pass."""\n', "`pass`, even in a docstring (line 4)"),
        (TRITON + "try:\n    a = 1\nfinally:\n    a = 2\n", "`try` and `except` (line 4)"),
        (TRITON + "import threading\n", "threads"),
        (TRITON + "class Lazy(torch.Tensor): ...\n", "subclasses of Tensor"),
        (SUM, "no Triton or CUDA kernel"),
    ],
)
def test_an_export_says_what_the_static_check_refuses(kernelbench, source, cause):
    said = notes(kernelbench, source)
    assert cause in said if cause else "static check" not in said


@pytest.mark.parametrize(
    ("inputs", "measured", "given", "warns"),
    [
        ("torch.rand(3)", "tf32", "fp32", False),
        ("torch.rand(3).half()", "fp16", "fp16", False),
        ("torch.rand(3).half()", "bf16", "bf16", True),
        ("torch.randint(9, (3,))", "fp32", "fp32", True),
        ("torch.rand(3) > 0.5", "fp32", "fp32", True),
    ],
)
def test_an_export_gives_the_precision_and_warns_of_the_cast(kernelbench, inputs, measured, given, warns):
    said = notes(kernelbench, TRITON, inputs, precision=measured)
    assert f"precision={given} " in said and ("TF32" in said) == (measured == "tf32")
    assert ("another dtype (line 5)" in said) == warns


def test_only_a_kernelbench_prompt_tells_of_the_static_check(archive):
    archive.record(archive.add(SUM, "seed", ""), "screen", synthetic.timed(90))
    assert "static check" not in Study(archive, Settings()).ask().prompt
    archive.describe(synthetic.replace(synthetic.BRIEF, format="kernelbench"))
    prompt = Study(archive, Settings()).ask().prompt
    assert "the word `pass`" in prompt and "refuses NVRTC" in prompt


def test_a_prompt_shows_inductors_code_though_the_check_refused_it(kernelbench):
    kernelbench.record(kernelbench.add(SUM, "seed", "the reference"), "screen", synthetic.timed(100))
    refused = Result("wrong", "the reference is the less exact", inductor="def fused_0(): ...")
    kernelbench.record(kernelbench.add(TRITON, "seed", "torch.compile"), "screen", refused)
    study = Study(kernelbench, Settings())
    prompt = [study.ask() for _ in range(2)][-1].prompt
    assert "def fused_0" in prompt and "is the less exact" in prompt


def test_no_prompt_is_spent_on_repairing_the_compiled_seed():
    problem = saved("p.py", PROBLEM.format("") + "def get_init_inputs(): ...\n")
    run = Run.create(task=problem, gpu="h100", queue_only=True)
    archive, (eager, compiled) = run._archive, run.candidates
    archive.move_to(synthetic.CARD, archive.brief)
    archive.record(eager, "screen", synthetic.timed(100))
    archive.record(compiled, "screen", Result("wrong", "not close", inductor="def fused_0(): ..."))
    ticket = run.ask()
    assert ticket.operator != "repair" and ticket.parent == eager.id and "def fused_0" in ticket.prompt
