"""A user's training script, and quick ways from it to tasks, runs and a patch, without new processes."""

import contextlib
import importlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import synthetic
import torch
from in_process import evolve

from evolve import Run, UsageError
from evolve.capture import process
from evolve.evaluator import formats
from evolve.evaluator.protocol import CaseTime, Result

# A layer that sleeps is slow on any machine, whatever else runs there.
LAYERS = """\
import time

import torch
from torch import nn

GAIN = 2.0


def wait():
    if not torch.compiler.is_compiling():
        time.sleep(0.004)


def swirl(x):
    wait()  # In swirl.
    return x.sin() * GAIN


class Norm(nn.Module):
    def __init__(self, index, eps=1e-6):
        super().__init__()
        self.weight, self.index, self.eps = nn.Parameter(torch.rand(16) + 0.5), index, eps

    def forward(self, x):
        wait()  # In Norm.
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class Gate(nn.Module):
    def forward(self, x):
        wait()
        return x * x.sigmoid() * GAIN


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.norm, self.linear, self.gate = Norm(index), nn.Linear(16, 16), Gate()

    def forward(self, x):
        return x + self.gate(self.linear(self.norm(x)))


def build():
    return nn.Sequential(Block(0), Block(1))
"""
TRAINING = """

model, batch = build(), torch.randn(8, 16)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)


def step():
    print("a step")
    swirl(model(batch)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
# The tests learn which path a call took from this list, as `user_package.kernel_calls` reads it.
COUNTING = "import sys\n\nimport torch\n\ncalls = vars(sys).setdefault('kernel_calls', [])\n\n\n"
NORM = COUNTING + (
    "def forward(self, x):\n    calls.append('norm')\n"
    "    return torch.nn.functional.rms_norm(x, [16], self.weight, self.eps)\n"
)
GATE = (
    COUNTING + "def forward(self, x):\n    calls.append('gate')\n    return 2 * torch.nn.functional.silu(x)\n"
)
SWIRL = COUNTING + "def swirl(x):\n    calls.append('swirl')\n    return 2 * x.sin()\n"
MACHINE = replace(synthetic.CARD, gpu="cpu", name="CPU")


@contextlib.contextmanager
def forgetting_imports():
    """The user's modules are imported anew, from the working directory."""
    with mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]), mock.patch.object(sys, "argv", [""]):
        importlib.invalidate_caches()
        try:
            yield
        finally:
            for file in Path().glob("*.py"):
                sys.modules.pop(file.stem, None)


@contextlib.contextmanager
def in_this_process():
    """Each job on a step runs here, which saves the seconds that importing torch takes."""

    def run(job, step, folder, /, **arguments):
        with contextlib.chdir(folder), forgetting_imports(), contextlib.redirect_stdout(None):
            answer = json.loads(
                json.dumps(process._serve({"job": job, "step": step, "arguments": arguments}))
            )
        if "error" in answer:
            raise UsageError(answer["error"])
        return answer

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On busy cores, a pool of threads stalls for longer than a layer sleeps.
    try:
        with mock.patch.object(process, "run", run), torch.random.fork_rng():
            yield
    finally:
        torch.set_num_threads(threads)


def profile(script, *options, status=0):
    """Its rows by name, or with status 2 the error."""
    Path("train.py").write_text(script)
    with in_this_process():
        output = evolve("profile", "train.py:step", "-o", "tasks", "--json", *options, status=status)
    return output if status else {row["name"]: row for row in json.loads(output)["layers"]}


def task(name):
    (folder,) = Path("tasks").glob(f"*-{name}")
    return formats.find(str(folder))


def pretend_search(name, kernel, time_us=10.0, runs_dir="runs"):
    """A run whose judge passed this kernel unseen, at a made-up time against the original's 100 µs."""
    Path("kernel.txt").write_text(kernel)
    (folder,) = Path("tasks").glob(f"*-{name}")
    with forgetting_imports():
        options = {"gpu": "cpu", "compile": False, "seed_file": "kernel.txt"}
        archive = Run.create(runs_dir, queue_only=True, task=str(folder), **options)._archive
        (judged := formats.load(archive.problem, torch.device("cpu"))).prepare()
    archive.move_to(MACHINE, judged.brief())
    cases = [CaseTime("", time_us, 100.0, None) for _ in judged.benchmarks()]
    archive.record(archive.candidates()[0], "confirm", Result("ok", None, time_us, 1.0, 100.0, cases=cases))
    return archive


def export_patch(*options, status=0):
    with in_this_process():
        return evolve("export", "--as", "patch", *options, status=status)
