"""GPU programs compile with no GPU. The compilers are real; only the driver is a stand-in."""

import os
import runpy
from types import SimpleNamespace

import pytest
import torch
import triton
from cuda.bindings import driver
from driving import ROOT
from triton.backends.compiler import GPUTarget

from evolve.evaluator import device, tasks
from evolve.export.launcher import inline
from evolve.programs import program
from evolve.search.creation import built_in_seeds

TRITON_CORPUS = [p for p in sorted(ROOT.glob("tests/corpus/*/*.py")) if "@triton.jit" in p.read_text()]
# From the smallest GPU up: its SMs, the KB of shared memory on one, and the KB that one block may have.
GPUS = {
    "t4": (40, 64, 64),
    "l4": (58, 100, 99),
    "rtx5090": (170, 100, 99),
    "a100": (108, 164, 163),
    "b200": (148, 228, 227),
    "h100": (132, 228, 227),
}


def seed_cases():
    """Each seed for the H100 and for its newest GPU, and with its last knob choices for its smallest.

    With EVERY_GPU=1, each seed is compiled both ways for every GPU that gets it, which takes minutes.
    """
    gpus_of = {}
    for gpu in GPUS:
        for seed in (path for task in tasks.names() for path in built_in_seeds(task, gpu)):
            if any(word in seed.read_text() for word in ("evolve_cuda", "@triton.jit")):
                gpus_of.setdefault(seed, []).append(gpu)
    for seed, gpus in gpus_of.items():
        cases = {("h100", "default"), (max(gpus, key=device.CAPABILITIES.get), "default"), (gpus[0], "last")}
        if os.getenv("EVERY_GPU"):
            cases = {(gpu, knobs) for gpu in gpus for knobs in ("default", "last")}
        for gpu, knobs in sorted(cases):
            yield pytest.param(seed, gpu, knobs, id=f"{seed.parent.name}/{seed.stem}-{gpu}-{knobs}")


class OnHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        return function(*arguments, **{k: v for k, v in (options or {}).items() if k != "device"})


@pytest.fixture
def gpu():
    return "h100"


@pytest.fixture
def cubins(monkeypatch, tmp_path, gpu):
    """Collects what a program builds, and loads and launches none of it."""
    built, run = [], triton.JITFunction.run
    (major, minor), (sms, sm_kb, block_kb) = device.CAPABILITIES[gpu], GPUS[gpu]
    properties = SimpleNamespace(multi_processor_count=sms, shared_memory_per_multiprocessor=sm_kb * 1024)

    def allow_shared_memory(function, attribute, size):
        assert size <= block_kb * 1024
        return (0,)

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        assert kernel.metadata.shared <= block_kb * 1024
        built.append(kernel.asm["cubin"])
        return kernel

    def find_function(cubin, name):
        assert b".text." + name + b"\0" in cubin
        built.append(cubin)
        return 0, name

    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
        get_benchmarker=lambda: lambda launch, quantiles: launch() or [1.0] * 3,
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(lambda _: card), raising=False)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "__getitem__", lambda kernel, grid: lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, minor))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent"):
        monkeypatch.setattr(driver, name, lambda _: (0, 0))
    monkeypatch.setattr(driver, "cuModuleLoadData", lambda cubin: (0, cubin))
    monkeypatch.setattr(driver, "cuModuleGetFunction", find_function)
    monkeypatch.setattr(driver, "cuGetProcAddress", lambda *_: (0, 0))
    monkeypatch.setattr(driver, "cuFuncSetAttribute", allow_shared_memory)
    with OnHost():
        yield built


@pytest.mark.parametrize(("seed", "gpu", "knobs"), list(seed_cases()))
def test_seed_compiles_and_fits_shared_memory(cubins, tmp_path, seed, gpu, knobs):
    source = seed.read_text()
    last = {name: knob.choices[-1] for name, knob in program.knobs(source).items()}
    assert last
    values = last if knobs == "last" else {}
    (path := tmp_path / "submission.py").write_text(
        inline(program.with_knobs(source, values), current_stream=False)
    )
    assert callable(runpy.run_path(str(path))["custom_kernel"])
    assert cubins and all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize("path", [p for p in TRITON_CORPUS if "error" not in p.stem], ids=lambda p: p.stem)
def test_triton_kernel_of_the_corpus_compiles(cubins, monkeypatch, path):
    monkeypatch.syspath_prepend(path.parent)
    __import__(path.stem).custom_kernel((torch.ones(1023), torch.empty(1)))
    assert cubins
