"""Right and wrong solutions of ordinary modules: writes, state, weights, rounding, dtypes and dropout."""

import functools
import sys
import textwrap

import pytest
import torch
from judging import examined, refusal

from evolve.evaluator.protocol import Problem, UsageError

MODULE = """\
import torch
import torch.nn.functional as F
from torch import nn


class {name}(nn.Module):
    def __init__(self{parameters}):
        super().__init__()
{init}

    def forward(self, x, y=None, z=None):
{forward}
"""


def module(init, forward, name="ModelNew", parameters=""):
    """Statements are separated by `; `, and the last of `forward` is its result."""
    *steps, result = forward.split("; ")
    init, forward = (
        textwrap.indent("\n".join(x), " " * 8) for x in (init.split("; "), [*steps, f"return {result}"])
    )
    return MODULE.format(name=name, parameters=parameters, init=init, forward=forward)


@functools.cache
def task_of(init, forward, inputs, device="cpu", precision="fp32", parameters="", arguments="[]"):
    source = module(init, forward, "Model", parameters)
    source += (
        f"\n\ndef get_inputs():\n    return [{inputs}]\n\n\ndef get_init_inputs():\n    return {arguments}\n"
    )
    return examined(
        Problem("mine", "kernelbench", {"reference.py": source}, {"precision": precision}), device
    )


X = "torch.rand(24, 12)"
LINEAR, NORM, BATCH_NORM = (
    "self.fc = nn.Linear(12, 12)",
    "self.n = nn.LayerNorm(12)",
    "self.n = nn.BatchNorm1d(12)",
)
ONES, ZEROS = "nn.Parameter(torch.ones(12))", "nn.Parameter(torch.zeros(12))"
STATISTICS = "self.register_buffer('var', torch.ones(12)); self.register_buffer('mean', torch.zeros(12))"
DEEP = "self.net = nn.Sequential(*[nn.Linear(64, 64) for _ in range(18)])"
HIDDEN = f"{LINEAR}; self.h = torch.zeros(24, 12)"
# The reference's __init__, forward and inputs. Then solutions: __init__ or None for the same, forward, and
# words of the refusal or None for a right one.
TASKS = {
    "a cache": (
        ("", "x[3] = y; x.sum(1)", f"{X}, torch.rand(12)"),
        (None, "x[3].copy_(y); x.double().sum(1).float()", None),
        (None, "s = x.sum(1); s[3] = y.sum(); s", "writes into input tensor 0"),
        (None, "x[3] = y; s = x.sum(1); x[4] = 0; s", "writes into input tensor 0"),
        (None, "x[3] = y; s = x.sum(1); y.zero_(); s", "writes its input"),
    ),
    "a small update in place": (
        ("", "x.add_(y, alpha=1e-4); y * 2", f"{X}, torch.rand(12)"),
        (None, "x.copy_(x.double() + y.double() / 1e4); y + y", None),
        (None, "y * 2", "writes into input tensor 0"),
    ),
    "a result in place": (
        ("", "x.relu_()", X),
        (None, "x.clamp_(min=0)", None),
        (None, "x.relu()", "writes into input tensor 0"),
    ),
    "a norm's weights": (
        (f"{NORM}; {LINEAR}", "self.fc(self.n(x))", X),
        (
            f"self.b, self.g = {ZEROS}, {ONES}; {LINEAR}",
            "self.fc(F.layer_norm(x, (12,), self.g, self.b))",
            None,
        ),
        (
            "scratch = torch.zeros(12); n, fc = nn.LayerNorm(12), nn.Linear(12, 12); "
            "self.register_buffer('w', (fc.weight * n.weight).T.clone()); self.b = nn.Parameter(fc(n.bias))",
            "F.layer_norm(x, (12,)) @ self.w + self.b",
            None,
        ),
        (None, "self.fc(F.layer_norm(x, (12,)))", "varied weights"),
        (None, "self.fc(F.layer_norm(x, (12,), self.n.weight))", "varied weights"),
        (None, "self.fc(F.layer_norm(x, (12,), self.n.weight.abs(), self.n.bias))", "varied weights"),
        (LINEAR, "self.fc(F.layer_norm(x, (12,)))", "varied weights"),
        (None, "self.fc(F.layer_norm(x, (12,), self.n.weight, self.n.bias, 1e-6))", "times 0.01"),
    ),
    "two norms": (
        ("self.a = nn.LayerNorm(12); self.b = nn.LayerNorm(12)", "self.b(self.a(x).tanh())", X),
        ("self.b = nn.LayerNorm(12); self.a = nn.LayerNorm(12)", "self.b(self.a(x).tanh())", None),
        (None, "self.a(self.a(x).tanh())", "varied weights"),
    ),
    "a constant matrix": (
        ("self.w = nn.Parameter(torch.ones(12, 5) * 0.5)", "x @ self.w", X),
        ("self.t = nn.Parameter(torch.full((5, 12), 0.5))", "x @ self.t.T", None),
        (None, "x.sum(1, True).expand(24, 5) / 2", "varied weights"),
    ),
    "a scalar and a buffer": (
        (
            "self.s = nn.Parameter(torch.tensor(2.0)); self.register_buffer('b', torch.zeros(12))",
            "x * self.s + self.b",
            X,
        ),
        (None, "torch.addcmul(self.b, x, self.s)", None),
        (None, "x * 2 + self.b", "varied weights"),
        (None, "x * self.s", "varied weights"),
    ),
    "a deep model whose input fades out": (
        (DEEP, "self.net(x.relu())", "torch.rand(8, 64)"),
        (
            "draw = lambda *shape: nn.Parameter((torch.rand(shape) - 0.5) / 4); "
            "self.p = nn.ParameterList(draw(*shape) for _ in range(18) for shape in [(64, 64), (64,)])",
            "x = x.relu(); [x := x.half().float() @ w.T + b for w, b in zip(self.p[::2], self.p[1::2])]; x",
            None,
        ),
        (None, "self.net(x)", "varied weights"),
    ),
    "a model too unstable for TF32": (
        (BATCH_NORM, "self.n((x * 1000).sin())", X),
        (None, "self.n((x.T * 1000).sin().T.contiguous())", None),
        (
            None,
            "F.batch_norm((x * 1000).sin(), None, None, self.n.weight, self.n.bias, True)",
            "running_mean",
        ),
    ),
    "a causal mask": (
        ("self.register_buffer('m', torch.ones(24, 12).tril())", "x * self.m", X),
        ("", "x.tril()", None),
    ),
    "frozen statistics": (
        (f"{BATCH_NORM}.eval()", "self.n(x)", X),
        (
            "n = nn.BatchNorm1d(12); self.a = nn.Parameter(n.weight * (n.running_var + n.eps).rsqrt()); "
            "self.b = nn.Parameter(n.bias - n.running_mean * self.a)",
            "x * self.a + self.b",
            None,
        ),
        (None, "x * self.n.weight + self.n.bias", "varied weights"),
    ),
    "running statistics": (
        (BATCH_NORM, "self.n(x)", X),
        (
            f"self.g, self.b = {ONES}, {ZEROS}; {STATISTICS}",
            "F.batch_norm(x, self.mean, self.var, self.g, self.b, True)",
            None,
        ),
        (None, "F.batch_norm(x, None, None, self.n.weight, self.n.bias, True)", "n.running_mean"),
        (
            f"self.g, self.b = {ONES}, {ZEROS}",
            "F.batch_norm(x, None, None, self.g, self.b, True)",
            "keeps none like it",
        ),
    ),
    "a hidden state": (
        (HIDDEN, "self.h = (self.fc(x) + self.h).tanh(); self.h", X),
        (f"{LINEAR}; self.t = torch.zeros(12, 24)", "self.t.add_(self.fc(x).T).tanh_(); self.t.T", None),
        (None, "(self.fc(x) + self.h).tanh()", "varied weights"),
    ),
    "a counter": (
        ("self.calls = 0", "self.calls += 1; x * (2 if self.calls > 5 else 1)", X),
        ("self.seen = []", "self.seen.append(0); x * (1 + (len(self.seen) > 5))", None),
        (None, "self.calls += 1; x + 0", "varied weights"),
    ),
    "an infinite output": (
        ("", "x.relu().tril(-4).log().logsumexp(1)", X),
        (None, "x.relu().tril(-4).sum(1).log()", None),
        (None, "x.abs().tril(-4).sum(1).log()", "signed"),
    ),
    "a clamp that its inputs never reach": (
        ("", "x.clamp(max=1.5)", X),
        (None, "x + 0", "signed"),
    ),
    "pure rounding noise": (
        (f"{LINEAR}; {NORM}", "self.n(self.fc(x)).mean(1)", X),
        (None, "self.n(self.fc(x)).flip(1).cumsum(1)[:, -1] / 12", None),
        (
            None,
            "y = F.layer_norm(self.fc(x).double(), (12,)); (y * self.n.weight + self.n.bias).mean(1).float()",
            None,
        ),
        (None, "x.new_zeros(24)", "varied weights"),
    ),
    "a reference less exact than the tolerance": (
        ("", "(x + 1e4) - 1e4", X),
        (None, "x + 0", "the reference is the less exact side"),
        (None, "x + 0.1", "this program is the less exact side"),
    ),
    "bfloat16": (
        ("self.w = torch.randn(12, 12).bfloat16()", "x @ self.w", f"{X}.bfloat16()"),
        (
            "self.register_buffer('w', torch.randn(12, 12).bfloat16())",
            "(x.float() @ self.w.float()).to(x.dtype)",
            None,
        ),
        (None, "x @ self.w * 1.05", "elements differ"),
    ),
    "float8": (
        ("", "(x * 3).to(torch.float8_e4m3fn)", X),
        (None, "(x + x + x).to(torch.float8_e4m3fn)", None),
        (None, "(x * 3.2).to(torch.float8_e4m3fn)", "elements differ"),
    ),
    "large integers": (
        ("", "x * 3 % 1000", "torch.randint(2**40, 2**41, (50,))"),
        (None, "(x + x + x) % 1000", None),
        (None, "x.float().long() * 3 % 1000", "elements differ"),
    ),
    "booleans": (
        ("", "x * y, x > 0.5", f"{X}, {X} > 0.5"),
        (None, "torch.where(y, x, 0), ~(x <= 0.5)", None),
        (None, "x * y, x.abs() > 0.5", "signed"),
    ),
    "inputs that run only as KernelBench casts them": (
        (LINEAR, "self.fc(x)", f"{X}.double()"),
        (None, "x @ self.fc.weight.T + self.fc.bias", None),
    ),
    "dropout": (
        (LINEAR, "F.dropout(self.fc(x), 0.3)", X),
        (None, "self.fc(x) * F.dropout(torch.ones_like(x), 0.3)", None),
        (None, "torch.manual_seed(42); F.dropout(self.fc(x), 0.3)", "elements differ"),
        (None, "self.fc(x)", "elements differ"),
    ),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", TASKS)
def test_verdicts(name, device):
    reference, *solutions = TASKS[name]
    task = task_of(*reference, device)
    assert refusal(task, task.baseline) is None
    for init, forward, words in solutions:
        reason = refusal(task, module(reference[0] if init is None else init, forward))
        assert words in (reason or "") if words else reason is None, f"{forward}: {reason}"


@pytest.mark.parametrize(
    ("precision", "error", "passes"), [("fp32", 5e-4, False), ("tf32", 5e-4, True), ("tf32", 5e-3, False)]
)
def test_the_precision_sets_the_tolerance(precision, error, passes, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    task = task_of("", "x + 1", X, precision=precision)
    assert (refusal(task, module("", f"(x + 1) * {1 + error}")) is None) == passes


@pytest.mark.parametrize(
    ("where", "case"), [("x > 1", "times 3"), ("x.max() < 0.02", "times 0.01"), ("x < 0", "negated")]
)
def test_tf32_holds_scaled_inputs_to_the_tolerance_of_the_hidden_tests(where, case, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    near, off = (module("", f"(x + 5) * (1 + {error} * ({where}))") for error in (5e-4, 5e-3))
    assert refusal(task_of("", "x + 5", X), off) is None
    task = task_of("", "x + 5", X, precision="tf32")
    assert refusal(task, near) is None
    assert case in refusal(task, off)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_half_precision_casts_weights_and_inputs_but_not_labels(precision):
    forward = "F.cross_entropy(self.fc(x), y, reduction='none')"
    task = task_of(LINEAR, forward, f"{X}, torch.randint(12, (24,))", precision=precision)
    exact = "F.cross_entropy(self.fc(x).float(), y, reduction='none')"
    assert refusal(task, module(LINEAR, f"{exact}.to(x.dtype)")) is None
    assert "torch.float32 tensor" in refusal(task, module(LINEAR, exact))


def test_a_cast_that_breaks_the_task_is_named_as_the_cause():
    with pytest.raises(UsageError, match="--precision bf16 is the cause"):
        task_of("", "x @ torch.ones(12, 3)", X, precision="bf16")


@pytest.mark.parametrize("arguments", ["[12]", "[[], {'n': 12}]", "[[12], {}]", "{'n': 12}"])
def test_each_convention_for_the_constructors_arguments(arguments):
    init = "self.w = nn.Parameter(torch.randn(n))"
    task = task_of(init, "x * self.w", X, parameters=", n", arguments=arguments)
    assert refusal(task, module(init, "self.w * x", parameters=", n")) is None


def test_arguments_that_do_not_fit_are_named():
    with pytest.raises(UsageError, match=r"Model\(n\) cannot take what get_init_inputs\(\) returns"):
        task_of("", "x", X, parameters=", n", arguments="[1, 2]")


def test_a_variation_that_cannot_be_used_is_named():
    (warning,) = task_of("", "x.log()", X).warnings
    assert "not checked on inputs that are signed or negated" in warning
    assert not task_of(*TASKS["pure rounding noise"][0]).warnings
    assert "signed" not in str(task_of(*TASKS["an infinite output"][0]).warnings)


def test_state_that_cannot_be_reset_is_named():
    with pytest.raises(UsageError, match="another result when a call is repeated"):
        task_of("self.count = iter(range(10**6))", "x + next(self.count)", X)


def test_a_cached_table_is_not_rebuilt_for_each_call():
    task = task_of(
        "self.t = None", "self.t = x.new_ones(12).cumsum(0) if self.t is None else self.t; x * self.t", X
    )
    assert "'resets': False" in task.files()["_adapter.py"]


REFERENCE = """\
import torch


def generate_input(size, seed):
    torch.manual_seed(seed)
    return torch.randn(4, size), torch.randn(size), {out}


def ref_kernel(data):
    cache, new, out = data
    {body}


def check_implementation(data, output):
    return torch.allclose(output, ref_kernel(data), 1e-5, 1e-5), "differs"
"""


@pytest.mark.parametrize(
    ("out", "body", "solution", "words"),
    [
        ("None", "cache[1] = new; return cache.sum(0)", "cache[1] = new; return cache.sum(0)", None),
        (
            "None",
            "cache[1] = new; return cache.sum(0)",
            "return cache.sum(0) - cache[1] + new",
            "input tensor 0",
        ),
        ("None", "cache[1] = new; return cache", "c = cache.clone(); c[1] = new; return c", "input tensor 0"),
        ("torch.empty(size)", "out[:] = new * 2; return new + 1", "return new + 1", "input tensor 2"),
        ("torch.empty(size)", "out[:3] = new[:3]; return new + 1", "out[:3] = new[:3]; return 1 + new", None),
        ("torch.empty(size)", "out[:] = new * 2; return out", "return new * 2", None),
        ("torch.zeros(size)", "out[:] = new * 2; return out", "return new * 2", None),
        ("None", "return (new + 1e4) - 1e4", "return new + 0", "the reference is the less exact side"),
    ],
)
def test_a_gpu_mode_folder(out, body, solution, words, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    spec = {"description": "", "tests": [], "benchmarks": [{"size": 50, "seed": 1}], "ranking_by": "last"}
    spec |= {"timeout": None, "gpus": [], "timing": "fill"}
    task = examined(Problem("mine", "gpu_mode", {"reference.py": REFERENCE.format(out=out, body=body)}, spec))
    reason = refusal(task, f"def custom_kernel(data):\n    cache, new, out = data\n    {solution}\n")
    assert words in (reason or "") if words else reason is None, reason
