"""A user's package, kernels for it that count their calls, and the way from those to an exported op."""

import importlib
import sys
from pathlib import Path

OPS = """\
import torch
import torch.nn.functional as F

from .util import slowly


def swiglu(a, b, scale=1.0):
    return slowly(F.silu(a)) * b * scale


class Norm(torch.nn.Module):
    def __init__(self, size=64, eps=1e-6):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(size)), eps

    def forward(self, x):
        return self.weight * slowly(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


norm = Norm()
"""
UTIL = """\
def slowly(x):
    for _ in range({}):
        x = x * 1.0
    return x
"""
# The tests learn which path a call took from this list, and not from the op's own word.
COUNTING = "import sys\n\nimport torch\n\ncalls = vars(sys).setdefault('kernel_calls', [])\n"
SWIGLU = (
    COUNTING
    + """

class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return torch.nn.functional.silu(a) * b

    @staticmethod
    def backward(ctx, grad):
        calls.append("backward")
        a, b = ctx.saved_tensors
        s = a.sigmoid()
        return grad * b * s * (1 + a * (1 - s)), grad * a * s


def swiglu(a, b, scale=1.0):
    calls.append("forward")
    return SwiGlu.apply(a, b)
"""
)
NORM = (
    COUNTING
    + """

def forward(self, x):
    calls.append("forward")
    return torch.nn.functional.rms_norm(x.detach(), [64], self.weight.detach(), 1e-6)
"""
)


def write(folder, wasted_steps=150):
    (package := Path(folder, "mypkg")).mkdir()
    for name, text in {"__init__.py": "", "ops.py": OPS, "util.py": UTIL.format(wasted_steps)}.items():
        (package / name).write_text(text)


def imported(folder, *names):
    sys.path.insert(0, str(folder))
    try:
        for name in [name for name in sys.modules if name.partition(".")[0] in ("mypkg", *names)]:
            del sys.modules[name]
        importlib.invalidate_caches()
        return [importlib.import_module(name) for name in ("mypkg.ops", *names)]
    finally:
        sys.path.remove(str(folder))


def kernel_calls(function, *args, **kwargs):
    """The result, and the passes of the kernel that ran for it."""
    calls = vars(sys).setdefault("kernel_calls", [])
    calls.clear()
    return function(*args, **kwargs), list(calls)
