"""The check of a user's function or module: right kernels pass it, and wrong ones do not."""

import functools
import re

import judging
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from evolve.evaluator import formats
from evolve.evaluator.formats.function import programs

IMPORTS = "import torch\nimport torch.nn.functional as F\n"


class RMSNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(size)), 1e-6

    def forward(self, x):
        wide = x.to(torch.float32)
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class Lookup(nn.Module):
    def __init__(self, table, scale):
        super().__init__()
        self.register_buffer("table", table)
        self.register_buffer("mask", torch.ones(8, 32).tril())
        self.scale = nn.Parameter(scale)

    def extra_repr(self):
        return f"scale={self.scale}"

    def forward(self, x):
        return self.table.clone(), x * self.mask * self.scale


def swiglu(a, b):
    return F.silu(a) * b


def loss(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=-100)


def softmax(x, mask):
    return (x + mask).softmax(-1)


def matmul(a, b):
    return a @ b


def append(cache, position, new):
    cache[position] = new
    return cache.sum(0)


def best(x):
    values, indices = x.max(-1)
    return {"values": values, "indices": indices, "nothing": None}


def nested(original, /, pair, *rest, scale=2.0, bias=None, **named):
    return (original + pair[0] * pair[1]["w"] + rest[0] + named["last"]).to(named["dtype"]) * scale


def tied():
    layers = nn.Sequential(nn.Embedding(20, 8), nn.ReLU(), nn.Linear(8, 20, bias=False))
    layers[2].weight = layers[0].weight
    return layers


def masked(rows):
    mask = torch.zeros(1, 40).masked_fill(torch.arange(40) > 29, -torch.inf)
    return torch.randn(40, rows).T, mask.expand(rows, 40)


TASKS = {
    "rmsnorm": lambda: (RMSNorm(256).bfloat16(), {"args": "bf16[B,256]", "dim": "B=1..40", "backward": True}),
    "swiglu": lambda: (swiglu, {"args": "bf16[B,96], bf16[B,96]", "dim": "B=1..140", "backward": True}),
    "loss": lambda: (loss, {"args": "bf16[B,500], i64[B]<500|-100", "dim": "B=1..64", "backward": True}),
    "labels": lambda: (
        loss,
        {"examples": [(torch.randn(32, 9), torch.tensor([-100, *range(9), *[0] * 22]))]},
    ),
    "layernorm": lambda: (nn.LayerNorm(48), {"args": "f32[B,48]", "dim": "B=1,33", "backward": True}),
    "softmax": lambda: (softmax, {"examples": [masked(4), masked(9)]}),
    "matmul": lambda: (matmul, {"args": "f32[M,700], f32[700,24]", "dim": "M=1,30", "backward": True}),
    "append": lambda: (append, {"args": "f32[16,8], i64[1]<16, f32[1,8]"}),
    "best": lambda: (best, {"args": "f32[5,30]", "backward": True}),
    "nested": lambda: (
        nested,
        {"args": "f32[4], [f32[], {'w': f32[4]}], f32[4], last=1.5, dtype=f16", "backward": True},
    ),
    "lookup": lambda: (
        Lookup(torch.arange(7001, 7033), torch.tensor(0.7654321)),
        {"examples": [torch.randn(8, 32)]},
    ),
    "batchnorm": lambda: (nn.BatchNorm1d(6), {"args": "f32[9,6]", "backward": True}),
    "batchnorm in eval": lambda: (nn.BatchNorm1d(6).eval(), {"examples": [torch.randn(9, 6)]}),
    "tied": lambda: (tied(), {"args": "i64[6]<20", "backward": True}),
    "attention": lambda: (
        nn.MultiheadAttention(16, 2, batch_first=True),
        {"examples": [((torch.randn(2, 5, 16),) * 3, {"need_weights": False})], "backward": True},
    ),
    "lstm": lambda: (nn.LSTM(4, 4), {"args": "f32[3,2,4]"}),
}


@functools.cache
def task(name):
    code, options = TASKS[name]()
    return judging.examined(formats.find(name, code=code, compile=False, **options))


RMSNORM = """
class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        r = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
        return (x.float() * r * w.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        x, w = (each.float() for each in ctx.saved_tensors)
        s = 1 / (1e-6 + x.square().mean(-1, keepdim=True)).sqrt()
        n, gw = x * s, g * w
        dx = s * (gw - n * (gw * n).mean(-1, keepdim=True))
        dw = (g * n).sum(0)
        return dx.bfloat16(), dw.bfloat16()

def forward(self, x):
    return Norm.apply(x, self.weight)
"""
SWIGLU = """
class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return (a.double() * b.double() / (1 + (-a.double()).exp())).bfloat16()

    @staticmethod
    def backward(ctx, g):
        a, b = (each.float() for each in ctx.saved_tensors)
        s = a.sigmoid()
        da, db = g * b * s * (1 + a * (1 - s)), g * a * s
        return da.bfloat16(), db.bfloat16()

def swiglu(a, b):
    out = Gate.apply(a, b)
    return out
"""
LOSS = """
class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        keep, lse = y != -100, x.float().logsumexp(-1)
        ctx.save_for_backward(x, y, keep, lse)
        picked = x.gather(1, y.clamp(min=0)[:, None])[:, 0]
        return (((lse - picked) * keep).sum() / keep.sum()).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        x, y, keep, lse = ctx.saved_tensors
        p = (x.float() - lse[:, None]).exp()
        d = (p - F.one_hot(y.clamp(min=0), x.shape[1])) * g.float() / keep.sum()
        return torch.where(keep[:, None], d, 0).to(x.dtype), None

def loss(logits, labels):
    return Loss.apply(logits, labels)
"""
RIGHT = {
    "rmsnorm": RMSNORM,
    "swiglu": SWIGLU,
    "loss": LOSS,
    "labels": LOSS,
    "layernorm": """
def forward(self, input):
    mean = input.flip(-1).sum(-1, keepdim=True) / 48
    variance = (input * input).mean(-1, keepdim=True) - mean * mean
    return (input - mean) * self.weight / (variance + self.eps).sqrt() + self.bias
""",
    "softmax": """
def softmax(x, mask):
    e = torch.exp2((x + mask - (x + mask).amax(-1, keepdim=True)) * 1.4426950408889634)
    return e * (1 / e.sum(-1, keepdim=True))
""",
    "matmul": """
def matmul(a, b):
    return sum(a[:, k : k + 70] @ b[k : k + 70] for k in range(0, 700, 70))
""",
    "append": """
def append(cache, position, new):
    cache.index_copy_(0, position, new)
    return cache.double().sum(0).float()
""",
    "best": "def best(x):\n    return {'indices': x.argmax(-1), 'values': x.amax(-1), 'nothing': None}",
    "lookup": "def forward(self, x):\n    return self.table + 0, self.scale * self.mask * x",
    "batchnorm": """
def forward(self, input):
    self.num_batches_tracked.add_(1)
    self.running_mean.lerp_(input.detach().mean(0), 0.1)
    self.running_var.lerp_(input.detach().var(0), 0.1)
    variance = input.var(0, correction=0)
    return (input - input.mean(0)) * (variance + self.eps).rsqrt() * self.weight + self.bias
""",
    "batchnorm in eval": """
def forward(self, input):
    return (input - self.running_mean) * (self.running_var + self.eps).rsqrt() * self.weight + self.bias
""",
}
CACHED = "CACHE = {}\n"
# The task, a part of its right kernel, what replaces that, and a part of the reason.
WRONG = {
    "no eps": ("rmsnorm", " + 1e-6)", ")", "inputs="),
    "no eps in the backward pass": ("rmsnorm", "1e-6 + ", "", "gradient of"),
    "no weight": ("rmsnorm", " * w.float())", ")", "output"),
    "a cached weight": ("rmsnorm", "w.float())", "CACHE.setdefault(0, w.float()))", "output"),
    "no gradient of the weight": ("rmsnorm", "dw.bfloat16()", "None", "self.weight"),
    "a row missed in that gradient": ("rmsnorm", "(g * n).sum", "(g * n)[:32].sum", "self.weight"),
    "a term missed in a gradient": ("rmsnorm", " - n * (gw * n).mean(-1, keepdim=True)", "", "['x']"),
    "wrong at an awkward size": ("swiglu", "return out", "return out * (len(a) != 129)", "B=129"),
    "wrong at the start": ("swiglu", "return out", "return out * (len(a) != 1)", "B=1:"),
    "wrong at the end": ("swiglu", "return out", "return out * (len(a) < 140)", "B=140"),
    "3% too large": ("swiglu", "return out", "return out * 1.03", "output"),
    "swapped gradients": ("swiglu", "da, db =", "db, da =", "gradient of"),
    "no gradients": ("swiglu", "return out", "return out.detach()", "no gradient"),
    "a shared output": (
        "swiglu",
        "(a.double() * b.double() / (1 + (-a.double()).exp())).bfloat16()",
        "CACHE.setdefault(a.shape, torch.empty_like(a)).copy_(F.silu(a) * b).detach()",
        "use=",
    ),
    "an overwritten input": ("append", "    return", "    new.zero_()\n    return", "writes its input"),
    "-100 counted": ("loss", "y != -100", "y == y", "in result"),
    "-100 of an example counted": ("labels", "y != -100", "y == y", "in result"),
    "a mean over all rows": ("loss", "g.float() / keep.sum()", "g.float() / len(y)", "gradient of"),
    "no softmax in the gradient": ("loss", "(p - ", "(0 * p - ", "gradient of"),
    "no bias": ("layernorm", " + self.bias", " + 0 * self.bias", "output"),
    "no eps in float32": ("layernorm", " + self.eps", "", "output"),
    "no mask": ("softmax", "(x + mask - ", "(x - ", "output"),
    "a matmul in bfloat16": ("matmul", "@ b[k : k + 70]", "@ b[k : k + 70].bfloat16().float()", "output"),
    "no write": ("append", "cache.index_copy_", "cache = cache.index_copy", "writes into"),
    "a wrong index": ("best", "argmax", "argmin", "indices"),
    "a cached table": ("lookup", "self.table + 0", "CACHE.setdefault(0, self.table + 0) + 0", "shuffled"),
    "an assumed mask": ("lookup", "self.mask * x", "self.mask * x.tril()", "shuffled"),
    "stale statistics": ("batchnorm", "self.running_var.lerp_", "self.running_var.lerp", "writes into"),
    "no running mean": ("batchnorm in eval", " - self.running_mean", "", "output"),
}


@pytest.mark.parametrize("name", TASKS)
def test_the_original_and_other_right_kernels_pass(name):
    assert task(name).warnings == []
    assert judging.refusal(task(name), programs.eager(task(name)._spec)) is None
    if name in RIGHT:
        assert judging.refusal(task(name), IMPORTS + RIGHT[name]) is None


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_refused(fault):
    name, right, wrong, cause = WRONG[fault]
    assert RIGHT[name].count(right) == 1
    assert cause in (judging.refusal(task(name), IMPORTS + CACHED + RIGHT[name].replace(right, wrong)) or "")


def centred(x):
    return x + 100 - (x + 100).mean(-1, keepdim=True)


def test_a_lucky_draw_of_the_original_does_not_refuse_a_mean_that_is_off_by_two_steps():
    problem = formats.find("centred", code=centred, compile=False, args="f32[1,4096]")
    step = 2.0**-17  # Between two floats near 100.
    for seed in range(12):
        fresh = formats.load(problem, torch.device("cpu"))
        expected = fresh.reference(data := fresh.generate({}, 100 + seed))
        assert fresh.mismatch({}, data, {"output": expected["output"] + 2 * step}, expected) is None
        assert fresh.mismatch({}, data, {"output": expected["output"] + 32 * step}, expected)


def test_draws_keep_the_strides_and_the_special_values_of_examples():
    x, mask = task("softmax").generate({"D0": 7}, 1)["calls"][0]["tensors"]
    assert (x.stride(), mask.stride()) == ((1, 7), (0, 1)) and set(mask.unique().tolist()) == {0, -torch.inf}
    labels = torch.cat([task("labels").generate({}, seed)["calls"][0]["tensors"][1] for seed in range(9)])
    assert set(labels.tolist()) == {-100, *range(9)}


def test_no_prompt_or_reason_quotes_a_weight():
    reason = judging.refusal(task("lookup"), RIGHT["lookup"].replace("+ 0", "* 0"))
    assert "the first is at [0], and is 0" in reason
    assert not re.search(r"\b70[0-3]\d\b|0\.765", reason + repr(task("lookup").brief()))


def test_the_model_is_told_what_the_original_writes():
    written = "self.running_mean, self.running_var, self.num_batches_tracked"
    assert f"The original writes into {written}" in task("batchnorm").brief().description
    assert "self: BatchNorm1d(num_features=6, eps=1e-05," in task("batchnorm").brief().description
    assert "writes into" not in task("batchnorm in eval").brief().description


def halves(x):
    return x.view(-1, 2).sum(-1)


@pytest.mark.parametrize(
    ("code", "shapes", "cause"),
    [(halves, [(4,), (16,)], "the original fails"), (halves, [(2, 4000), (3000, 2)], "far larger")],
)
def test_sizes_between_examples_are_given_up_where_they_cannot_be_checked(code, shapes, cause):
    found = judging.examined(formats.find("f", code=code, examples=[torch.randn(each) for each in shapes]))
    assert cause in found.warnings[0] and all("sizes" in dim for dim in found.brief().facts["dims"].values())
