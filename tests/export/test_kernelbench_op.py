"""A KernelBench solution as an op. A real task gives the facts, and only one test starts a judge."""

import copy
import functools
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import synthetic
import torch
from driving import evolve, saved
from user_package import kernel_calls

from evolve.evaluator.formats.kernelbench.task import KernelBench
from evolve.evaluator.protocol import Problem, UsageError
from evolve.export import export

PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def __init__(self, width, scale):
        super().__init__()
        self.linear, self.scale, self.last = torch.nn.Linear(width, width), scale, torch.nn.Identity()

    def forward(self, x, unused=None):
        return self.last(self.linear(x) * self.scale)


def get_inputs():
    return [torch.rand(8, 16)]


def get_init_inputs():
    return [16, 2.0]
"""
SOLUTION = """\
import sys

import torch

CACHE = {{}}


class ModelNew(torch.nn.Module):
    def __init__(self, width, scale):
        super().__init__()
        self.linear, self.scale, self.last = torch.nn.Linear(width, width), scale, torch.nn.Identity()
        {}

    def forward(self, x):
        vars(sys).setdefault("kernel_calls", []).append("forward")
        return {}
"""
PLAIN = "self.last(torch.addmm(self.linear.bias, x, self.linear.weight.T) * self.scale)"
LIVE = SOLUTION.format("", PLAIN)
STALE = {
    "folded": SOLUTION.format(
        "self.register_buffer('folded', self.linear.weight.T * scale, persistent=False)",
        "x @ self.folded + self.linear.bias * self.scale",
    ),
    "transposed": SOLUTION.format(
        "self.linear.weight.data = self.linear.weight.T.contiguous()", PLAIN.replace(".T", "")
    ),
    "renamed": SOLUTION.format("self.fc = self.linear; del self.linear", "self.fc(x) * self.scale"),
    "cached": SOLUTION.format(
        "", PLAIN.replace("self.linear.bias", "CACHE.setdefault(self, self.linear.bias.clone())")
    ),
}


@functools.cache
def brief_of(source, device):
    task = KernelBench(Problem("p", "kernelbench", {"reference.py": source}), torch.device(device))
    task.prepare()
    return task.brief()


def exported(solution, problem=PROBLEM, device="cpu", time_us=80, **changes):
    folder = Path(tempfile.mkdtemp(dir="."))
    names = {"gpu": "cpu"} if device == "cpu" else {"name": torch.cuda.get_device_name()}
    archive = synthetic.empty(folder / "run", None)
    archive.describe(Problem("p", "kernelbench", {"reference.py": problem}))
    brief = synthetic.replace(brief_of(problem, device), **changes)
    archive.move_to(synthetic.replace(synthetic.CARD, **names), brief)
    archive.record(archive.add(solution, "seed", ""), "confirm", synthetic.timed(time_us, True))
    export(archive, archive.leader(), folder / "fast.py", "op")
    exec((folder / "fast.py").read_text(), names := {})
    return SimpleNamespace(**names)


def takes_kernel(fast, model, x):
    """Checks the result too, and that the op told the truth about its path."""
    said = model.uses_kernel(x)
    result, calls = kernel_calls(model, x)
    torch.testing.assert_close(result, fast.Model.forward(model, x))
    assert calls == ["forward"] * said
    return said


def test_a_run_exports_one_file_that_needs_no_evolve():
    slow = "import time\n" + PROBLEM.replace(
        "return self.last", "time.sleep(0.005)\n        return self.last"
    )
    options = "--gpu", "cpu", "--no-compile", "--iterations", "0"
    evolve("run", "--task", saved("p.py", slow), "--seed-file", saved("k.py", LIVE), *options)
    assert "ModelNew(model)" in evolve("export", "--as", "op", "-o", "fast.py")
    script = (
        "import sys; sys.modules['evolve'] = None; import fast, p, pickle\n"
        "for model in fast.ModelNew(16, 2.0), fast.ModelNew(p.Model(16, 2.0)):\n"
        "    print(pickle.loads(pickle.dumps(model)).why_original(*p.get_inputs()))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout == "None\nNone\n", done.stderr
    doc = " ".join(runpy.run_path("fast.py")["__doc__"].split())
    assert "x eager PyTorch" in doc and "float32[8, 16]" in doc and "side streams" in doc
    assert str(Path.cwd()) not in Path("fast.py").read_text()


@pytest.mark.parametrize("kind", ["live", *STALE])
def test_changed_weights_reach_the_kernel_only_if_it_follows_them(kind):
    fast, x, follows = exported(STALE.get(kind, LIVE)), torch.randn(8, 16), kind == "live"
    torch.manual_seed(7)
    original, after = fast.Model(16, 2.0), torch.rand(1)
    torch.manual_seed(7)
    model = fast.ModelNew(*fast.get_init_inputs())
    assert takes_kernel(fast, model, torch.zeros(8, 16)) and torch.rand(1) == after
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)

    def step():
        model(x).square().sum().backward()
        original(x).square().sum().backward()
        torch.testing.assert_close(model.linear.weight.grad, original.linear.weight.grad)
        torch.optim.SGD(model.parameters(), 0.01).step()

    for change in (
        step,
        lambda: model.linear.bias.data.add_(1),
        lambda: model.load_state_dict(fast.Model(16, 2.0).state_dict(), assign=True),
        lambda: model.half().float(),
    ):
        change()
        assert takes_kernel(fast, model, x) == follows
        with torch.no_grad():
            assert takes_kernel(fast, model, x) == follows
        model.load_state_dict(original.state_dict())
        with torch.no_grad():
            assert takes_kernel(fast, model, x)
    wrapper = fast.ModelNew(original)
    assert wrapper.linear.weight is original.linear.weight and takes_kernel(fast, wrapper, x) == follows
    torch.manual_seed(42)
    assert takes_kernel(fast, fast.ModelNew(fast.Model(16, 2.0)), x)


def test_any_other_call_runs_the_original():
    fast, x = exported(LIVE), torch.randn(8, 16)
    model = fast.ModelNew(16, 2.0)
    for other in (torch.randn(9, 16), torch.randn(16, 8).T, torch.randn(129)[1:].view(8, 16)):
        assert not takes_kernel(fast, model, other)
    assert not takes_kernel(fast, fast.ModelNew(16, 3.0), x)
    assert not takes_kernel(fast, copy.deepcopy(model).double(), x.double())
    assert not takes_kernel(fast, copy.deepcopy(model).eval(), x)
    with torch.autocast("cpu"):
        assert not takes_kernel(fast, model, x)
    with torch.inference_mode():
        assert takes_kernel(fast, model, x) and model.uses_kernel(x=x)
    assert "faster" in exported(LIVE, time_us=200).ModelNew(16, 2.0).why_original(x)


def test_it_is_an_op_that_compiles_as_one_graph():
    fast, x = exported(LIVE), torch.randn(8, 16, requires_grad=True)
    model = fast.ModelNew(original := fast.Model(16, 2.0))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), original(x))
    result, calls = kernel_calls(compiled, x)
    got, wanted = (torch.autograd.grad(y.sum(), [x, *model.parameters()]) for y in (result, original(x)))
    torch.testing.assert_close(got, wanted)
    outcome, more = kernel_calls(torch.library.opcheck, model.op, (x, *model.parameters(), model.op_handle))
    assert set(outcome.values()) == {"SUCCESS"} and calls == ["forward"] and more


@pytest.mark.parametrize("layer", ["BatchNorm1d(width)", "Dropout()"])
def test_running_statistics_and_random_numbers_are_the_originals(layer):
    uncounted = (
        "torch.batch_norm(self.linear(x) * self.scale, *self.last.parameters(), self.last.running_mean, "
        "self.last.running_var, True, 0.1, 1e-5, False)"
    )
    solution = SOLUTION.format("", uncounted) if "Norm" in layer else LIVE
    fast = exported(solution.replace("Identity()", layer), PROBLEM.replace("Identity()", layer))
    original, x = fast.Model(16, 2.0), torch.randn(8, 16)
    model = fast.ModelNew(copy.deepcopy(original))
    for needs_grad in (False, True, False):
        with torch.set_grad_enabled(needs_grad):
            with torch.random.fork_rng():
                expected = original(x)
            assert model.uses_kernel(x) != needs_grad
            result, calls = kernel_calls(model, x)
        assert bool(calls) != needs_grad
        torch.testing.assert_close((result, model.state_dict()), (expected, original.state_dict()))


def test_a_solutions_flags_and_output_buffer_do_not_reach_the_caller():
    setup = "torch.backends.cudnn.benchmark = True; CACHE[0] = torch.empty(8, 16)"
    fast = exported(SOLUTION.format(setup, f"CACHE[0].copy_({PLAIN} * torch.backends.cudnn.benchmark)"))
    model, inputs = fast.ModelNew(16, 2.0).requires_grad_(False), [torch.randn(8, 16) for _ in range(16)]
    assert takes_kernel(fast, model, inputs[0]) and not torch.backends.cudnn.benchmark
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(model, inputs))
    torch.testing.assert_close(results, [fast.Model.forward(model, x) for x in inputs])


@pytest.mark.parametrize(("result", "cause"), [("x", "differ"), ("missing", "NameError")])
def test_a_kernel_that_fails_here_is_dropped_with_a_warning(result, cause):
    fast = exported(SOLUTION.format("", result))
    with pytest.warns(UserWarning, match=cause):
        assert not takes_kernel(fast, fast.ModelNew(16, 2.0), torch.randn(8, 16))


def test_what_cannot_be_an_op_gets_the_cause_and_the_remedy():
    with pytest.raises(UsageError, match=r"evolve resume .* --iterations 0"):
        exported(LIVE, facts={})
    with pytest.raises(UsageError, match=r"keeps state.*Leave --as out"):
        exported(LIVE, PROBLEM.replace("return self.last", "self.scale += 1\n        return self.last"))


@pytest.mark.gpu
def test_on_a_gpu_the_kernel_runs_only_on_the_default_stream_with_the_verified_flags(monkeypatch):
    kernel = (
        "import triton\nimport triton.language as tl\n\n\n@triton.jit\ndef times(y, scale):\n"
        "    at = y + tl.arange(0, 128)\n    tl.store(at, tl.load(at) * scale)\n\n\n"
    )
    solution = kernel + SOLUTION.format("", "(times[(1,)](y := self.linear(x), self.scale), y)[1]")
    fast, x = exported(solution, device="cuda"), torch.randn(8, 16, device="cuda")
    model = fast.ModelNew(16, 2.0).cuda().requires_grad_(False)
    assert takes_kernel(fast, model, x), model.why_original(x)
    model.linear.weight.data.mul_(2)
    assert takes_kernel(fast, model, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert not takes_kernel(fast, model, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, calls = kernel_calls(model, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, fast.Model.forward(model, x))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", not torch.backends.cudnn.allow_tf32)
    assert not calls and "TF32" in model.why_original(x)
