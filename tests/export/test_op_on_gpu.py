"""A Triton winner and a CUDA one, exported, in each of the ways that a model uses an op on a GPU."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import judging
import pytest
import torch
import user_package
from driving import evolve, saved, shown
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from user_package import COUNTING, kernel_calls

from evolve.evaluator import formats

pytestmark = pytest.mark.gpu
ARGS = "f32[B,64], f32[B,64]"
WRAPPER = """

class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        out = torch.empty_like(a)
        launch(a, b, a, out, out, 0)
        return out

    @staticmethod
    def backward(ctx, grad):
        calls.append("backward")
        a, b = ctx.saved_tensors
        da, db = torch.empty_like(a), torch.empty_like(b)
        launch(a, b, grad, da, db, 1)
        return da, db


def swiglu(a, b, scale=1.0):
    calls.append("forward")
    return SwiGlu.apply(a, b)
"""
TRITON = """
import triton
import triton.language as tl


@triton.jit
def kernel(A, B, G, X, Y, BACKWARD: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    a, b = tl.load(A + i), tl.load(B + i)
    s = tl.sigmoid(a)
    if BACKWARD:
        g = tl.load(G + i)
        tl.store(X + i, g * b * s * (1 + a * (1 - s)))
        tl.store(Y + i, g * a * s)
    else:
        tl.store(X + i, a * s * b)


def launch(a, b, g, x, y, backward):
    kernel[(len(a),)](a, b, g, x, y, backward)
"""
CUDA = '''
from evolve_cuda import compile_cuda

kernel = compile_cuda(r"""
extern "C" __global__ void swiglu(float* A, float* B, float* G, float* X, float* Y, int back) {
    int i = blockIdx.x * 64 + threadIdx.x;
    float a = A[i], b = B[i], s = 1.f / (1.f + expf(-a));
    if (back) { X[i] = G[i] * b * s * (1 + a * (1 - s)); Y[i] = G[i] * a * s; }
    else X[i] = a * s * b;
}
""", "swiglu")


def launch(a, b, g, x, y, backward):
    kernel(len(a), 64, a, b, g, x, y, backward)
'''
BOTH = ["forward", "backward"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """One run has both kernels as its seeds."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("project")):
        user_package.write(folder, wasted_steps=40)
        task = ["--task", "mypkg.ops:swiglu", "--args", ARGS, "--dim", "B=2..100", "--backward"]
        for name, source in {"triton": TRITON, "cuda": CUDA}.items():
            task += ["--seed-file", saved(f"{name}_seed.py", COUNTING + source + WRAPPER)]
        evolve("run", *task, "--no-compile", "--iterations", "0", "--budget", "70s")
        for seed in shown()["candidates"]:
            evolve("export", "--id", seed["id"], "-o", f"fast_{seed['note']}")
    return folder


@pytest.fixture(scope="module", params=["triton", "cuda"])
def made(request, project):
    ops, exported = user_package.imported(project, f"fast_{request.param}_seed")
    return SimpleNamespace(fast=exported.swiglu, original=ops.swiglu)


def drawn(rows=50, dtype=torch.float32, strides=(64, 1), offset=0):
    values = torch.randn(2 * rows * 64 + 1, dtype=dtype, device="cuda")
    return values.as_strided((rows, 64), strides, offset).detach().requires_grad_()


def step(function, a, b):
    output = function(a, b)
    return [output.detach(), *torch.autograd.grad(output, [a, b], b.detach().cos())]


def check(made, got, a, b):
    torch.cuda.synchronize()
    torch.testing.assert_close(got, step(made.original, a, b))


@given(
    rows=st.integers(1, 120),
    dtype=st.sampled_from([torch.float32] * 4 + [torch.bfloat16]),
    layout=st.sampled_from([((64, 1), 0)] * 4 + [((64, 1), 1), ((128, 1), 0)]),
)
def test_a_plain_call(made, rows, dtype, layout):
    a, b = drawn(rows, dtype), drawn(rows, dtype, *layout)
    got, calls = kernel_calls(step, made.fast, a, b)
    check(made, got, a, b)
    assert calls == BOTH * (2 <= rows <= 100 and dtype == torch.float32 and layout == ((64, 1), 0))


def test_opcheck(made):
    outcome, calls = kernel_calls(torch.library.opcheck, made.fast.op, (drawn(), drawn()))
    assert set(outcome.values()) == {"SUCCESS"} and set(calls) == set(BOTH)


@pytest.mark.parametrize("count", [1, 2])
def test_side_streams_whose_inputs_arrive_late(made, count):
    pairs, results = [(drawn(), drawn()) for _ in range(count)], []
    torch.cuda.synchronize()
    for a, b in pairs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            a.detach().normal_()
            results.append(kernel_calls(step, made.fast, a, b))
    for (got, calls), pair in zip(results, pairs, strict=True):
        check(made, got, *pair)
        assert calls == BOTH


def test_threads(made):
    pairs = [(drawn(), drawn()) for _ in range(16)]
    with ThreadPoolExecutor(4) as threads:
        results, calls = kernel_calls(lambda: list(threads.map(lambda pair: step(made.fast, *pair), pairs)))
    for got, pair in zip(results, pairs, strict=True):
        check(made, got, *pair)
    assert sorted(calls) == sorted(BOTH * 16)


def test_a_cuda_graph(made):
    step(made.fast, drawn(), drawn())
    a, b, graph = drawn(), drawn(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got, calls = kernel_calls(step, made.fast, a, b)
    a.detach().normal_()
    graph.replay()
    check(made, got, a, b)
    assert calls == BOTH


def test_fullgraph_and_autocast(made):
    compiled = torch.compile(lambda a, b: made.fast(a, b), fullgraph=True)
    for function, context in ((compiled, contextlib.nullcontext()), (made.fast, torch.autocast("cuda"))):
        a, b = drawn(), drawn()
        with context:
            got, calls = kernel_calls(step, function, a, b)
        check(made, got, a, b)
        assert calls == BOTH


def twice(function):
    """Inductor writes kernels around both calls, and reuses their buffers."""
    return lambda a, b: function(function(a.sin(), b).cos() * 2, b + 1).sin() + 1


@pytest.mark.filterwarnings("error:.*runs its forward pass again")
@pytest.mark.parametrize("options", [{"dynamic": False}, {"dynamic": True}, {"mode": "reduce-overhead"}])
def test_a_compiled_step_runs_each_pass_once(made, options):
    torch.compiler.reset()
    compiled = torch.compile(twice(made.fast), fullgraph=True, **options)
    for _ in range(4):  # A CUDA graph is replayed from the third step on.
        got, calls = kernel_calls(step, compiled, a := drawn(), b := drawn())
        torch.testing.assert_close(got, step(twice(made.original), a, b), rtol=1e-4, atol=1e-4)
        assert calls == ["forward"] * 2 + ["backward"] * 2


def test_a_compiled_step_leaks_no_memory_with_or_without_its_backward_pass(made):
    torch.compiler.reset()
    compiled, a, b = torch.compile(twice(made.fast), fullgraph=True, dynamic=False), drawn(), drawn()
    step(compiled, a, b)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        compiled(a, b)
        step(compiled, a, b)
    assert torch.cuda.memory_allocated() == before


def test_a_compiled_step_with_checkpointing(made):
    torch.compiler.reset()
    compiled = torch.compile(lambda a, b: checkpoint(made.fast, a, b, use_reentrant=False), fullgraph=True)
    got, calls = kernel_calls(step, compiled, a := drawn(), b := drawn())
    check(made, got, a, b)
    assert calls == ["forward", *BOTH]


def test_the_judge_refuses_a_kernel_that_ignores_the_current_stream(tmp_path):
    user_package.write(tmp_path)
    user_package.imported(tmp_path)
    task = judging.examined(formats.find("mypkg.ops:swiglu", args="f32[8,64], f32[8,64]"), "cuda")
    program = (
        "import torch\n\n\ndef swiglu(a, b, scale=1.0):\n"
        "    with torch.cuda.stream(torch.cuda.{}_stream()):\n"
        "        return torch.nn.functional.silu(a) * b\n"
    )
    assert judging.refusal(task, program.format("current")) is None
    assert "two side streams" in judging.refusal(task, program.format("default"))
