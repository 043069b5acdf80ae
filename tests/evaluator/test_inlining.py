"""The launcher, inlined and with no GPU. NVRTC is real; only the driver is a stand-in."""

import ctypes
import struct

import pytest
import torch
import triton
import triton.language as tl
from cuda.bindings import driver
from triton.backends.compiler import GPUTarget

from evolve.evaluator import inlining, rules
from evolve.evaluator.worker import launcher
from evolve.export.launcher import inline

SOURCE = """
struct Pair { int a, b; };
extern "C" __global__ void mixed(float* __restrict__ p, const int i, size_t u, float f, bool b, Pair s) {}
template <class T> __global__ void typed(T x, T y) {}
"""


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_int))


def run(source):
    exec(compile(source, "program", "exec", dont_inherit=True), names := {})
    return names


@pytest.fixture
def launches(monkeypatch):
    """Each launch that reaches the driver directly, as `cuLaunchKernel`'s arguments."""
    made, symbols = [], [None]  # A function's handle is its place among the symbols.

    def find_function(module, name):
        symbols.append(name)
        return 0, len(symbols) - 1

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
    def launch(address, function, pointers, extra):
        config = driver.CUlaunchConfig(_ptr=address)
        shape = [getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        rest = config.sharedMemBytes, int(config.hStream), pointers, config.numAttrs
        made.append((symbols[function], *shape, *rest))
        return 0

    monkeypatch.setattr(
        driver, "cuGetProcAddress", lambda *_: (0, ctypes.cast(launch, ctypes.c_void_p).value)
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 77, raising=False)
    for name in ("DeviceGet", "DevicePrimaryCtxRetain", "CtxSetCurrent", "CtxGetCurrent", "ModuleLoadData"):
        monkeypatch.setattr(driver, f"cu{name}", lambda *_: (0, 1))
    monkeypatch.setattr(driver, "cuModuleGetFunction", find_function)
    return made


def received(launch, *formats):
    """The arguments, as the driver reads them."""
    pointers = (ctypes.c_void_p * len(formats)).from_address(launch[9])
    both = zip(formats, pointers, strict=True)
    return [struct.unpack(each, ctypes.string_at(at, struct.calcsize(each)))[0] for each, at in both]


@pytest.mark.parametrize(
    "program",
    [
        "from evolve_cuda import compile_cuda as f",
        '"""É."""\r\nfrom __future__ import annotations\rfrom evolve_cuda import (\n compile_cuda as f)',
        "'é'; import os.path, evolve_cuda; f = os.path and evolve_cuda.compile_cuda",
        "import evolve_cuda as _evolve_cuda\nf = _evolve_cuda.compile_cuda",
        "from evolve_cuda import *\nf = checked(0, compile_cuda)",
        "@(lambda get: get())\ndef f():\n\tfrom evolve_cuda import compile_cuda\n\treturn compile_cuda",
        "try: from evolve_cuda import compile_cuda as f\nexcept ImportError: f = None",
    ],
)
def test_every_way_to_import_it_is_inlined(program):
    text = inline(program, current_stream=False)
    assert run(text)["f"].__name__ == "compile_cuda"
    assert "stream" not in text.lower() and inline(text, current_stream=True) == text


@pytest.mark.parametrize("program", ["x = 1\n", "# import evolve_cuda\n", "import evolve_cuda\n(", ""])
def test_other_programs_are_unchanged(program):
    assert inline(program, current_stream=True) == program


@pytest.mark.parametrize(("current_stream", "stream"), [(True, 77), (False, 0)])
def test_a_programs_names_and_the_launchers_stay_apart(launches, current_stream, stream):
    own = "Kernel = build = torch = driver = len = int = tuple = 5\nfrom evolve_cuda import compile_cuda\n"
    names = run(inline(own, current_stream=current_stream))
    (typed := names["compile_cuda"](SOURCE, "typed<double>"))((2, 3), 32, 1, 0.5)
    assert launches[0][:9] == (typed.symbol, 2, 3, 1, 32, 1, 1, 0, stream)
    assert received(launches[0], "d", "d") == [1.0, 0.5]
    assert names["Kernel"] == 5 and "Module" not in names and tuple(launcher.__all__) == inlining.PUBLIC


def test_arguments_take_the_parameters_types_or_are_refused(launches):
    mixed, good = launcher.compile_cuda(SOURCE, "mixed"), [None, -(2**31), 2**64 - 1, 3, True, Pair(1, 2)]
    for place, bad, words in [
        (0, torch.ones(1), "is on cpu"),
        (0, 1.0, "takes a tensor"),
        (1, 2**31, "does not fit"),
        (1, 1.0, "takes an integer"),
        (1, torch.tensor(1), "takes an integer"),
        (2, -1, "does not fit"),
        (3, torch.tensor(1.0), "takes a number"),
        (4, 2, "does not fit"),
        (5, driver.CUtensorMap(), "of 8 bytes"),
    ]:
        with pytest.raises(Exception, match=f"argument {place + 1} of mixed.*{words}"):
            mixed(1, 1, *good[:place], bad, *good[place + 1 :])
    with pytest.raises(TypeError, match="takes 6 arguments"):
        mixed(1, 1, *good[1:])
    with pytest.raises(TypeError, match="up to 3"):
        mixed((1, 1, 1, 1), 1, *good)
    mixed(1, 1, *good)
    assert [received(launch, *"PiQf?", "8s") for launch in launches] == [[0, *good[1:5], bytes(good[5])]]


def test_a_launch_during_another_has_arguments_of_its_own(launches, monkeypatch):
    typed, seen = launcher.compile_cuda(SOURCE, "typed<int>"), []

    def launch(*arguments):
        if received(arguments, "i") == [1]:
            typed(1, 1, 3, 4)
        seen.append(received(arguments, "i", "i"))
        return (0,)

    monkeypatch.setattr(driver, "cuLaunchKernel", launch)
    typed(1, 1, 0, 0)
    typed(1, 1, 1, 2)
    assert seen == [[0, 0], [3, 4], [1, 2]]


@triton.jit
def fill(out, count, value, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), value, mask=tl.arange(0, BLOCK) < count)


def compiled_fill(value="fp32", **options):
    signature = {"out": "*fp32", "count": "i64", "value": value, "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(fill, signature, {"BLOCK": 256})
    return triton.compile(source, GPUTarget("cuda", 90, 32), options)


def test_a_triton_kernel_gets_its_arguments_and_null_for_scratch_memory(launches, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (kernel := launcher.load_triton(compiled_fill(num_warps=2)))((5, 6), 4096, 2**40, 0.5)
    assert launches[0][:7] == (b"fill", 5, 6, 1, 64, 1, 1)
    assert received(launches[0], *"PqfPP") == [4096, 2**40, 0.5, 0, 0]
    with pytest.raises(TypeError, match="takes 3 arguments, not 4"):
        kernel(1, 4096, 1, 0.5, 256)
    for needs, options in (("bf16", {"value": "bf16"}), ("cooperative", {"launch_cooperative_grid": True})):
        with pytest.raises(TypeError, match=f"{needs}.*launch it through Triton"):
            launcher.load_triton(compiled_fill(**options))


def test_a_compile_error_gives_the_line_of_the_source(launches):
    with pytest.raises(RuntimeError, match=r"kernel.cu\(2\): error.*missing"):
        launcher.compile_cuda("\n__global__ void k() { missing(N); }", "k", N=1)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("import evolve_cuda\ngraph = torch.cuda.CUDAGraph()\n", "a CUDA graph cannot capture"),
        ("import evolve_cuda\nside = torch.cuda.Stream()\n", "reword: side = "),
        ("launcher = __import__('evolve_cuda')\n", "use an import statement"),
    ],
)
def test_a_program_that_would_not_work_as_submitted_is_refused(program, words):
    assert words in rules.violation(rules.as_submitted(program, "vectorsum_v2", "h100"))
