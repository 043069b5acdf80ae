"""GPU programs compile for the H100 with no card. The compilers are real; only the driver is a stand-in."""

import random
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from cuda.bindings import driver
from triton.backends.compiler import GPUTarget

from evolve import program

ROOT = Path(__file__).parents[2]
SEEDS = [path for path in sorted(ROOT.glob("seeds/vectorsum/*.py")) if "cpu" not in path.stem]
TRITON_CORPUS = [p for p in sorted(ROOT.glob("tests/corpus/*/*.py")) if "@triton.jit" in p.read_text()]
H100 = SimpleNamespace(multi_processor_count=132, shared_memory_per_multiprocessor=233_472)


class OnHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        return function(*arguments, **{k: v for k, v in (options or {}).items() if k != "device"})


@pytest.fixture
def cubins(monkeypatch, tmp_path):
    """Collects what a program builds, and loads and launches none of it."""
    built, run = [], triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        built.append(kernel.asm["cubin"])
        return kernel

    def find_function(cubin, name):
        assert b".text." + name + b"\0" in cubin
        built.append(cubin)
        return 0, name

    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_benchmarker=lambda: lambda launch, quantiles: launch() or [1.0] * 3,
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "__getitem__", lambda kernel, grid: lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: H100)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(driver, "cuModuleLoadData", lambda cubin: (0, cubin))
    monkeypatch.setattr(driver, "cuModuleGetFunction", find_function)
    monkeypatch.setattr(driver, "cuFuncSetAttribute", lambda function, name, value: (0,))
    with OnHost():
        yield built


@pytest.mark.parametrize("draw", range(4), ids=["default", "a", "b", "c"])
@pytest.mark.parametrize("seed", SEEDS, ids=lambda path: path.stem)
def test_seed_compiles(cubins, tmp_path, seed, draw):
    source, chance = seed.read_text(), random.Random(f"{seed.stem} {draw}")
    values = {name: chance.choice(knob.choices) for name, knob in program.knobs(source).items() if draw}
    (path := tmp_path / "submission.py").write_text(program.with_knobs(source, values))
    assert callable(runpy.run_path(str(path))["custom_kernel"])
    assert cubins and all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize("path", [p for p in TRITON_CORPUS if "error" not in p.stem], ids=lambda p: p.stem)
def test_triton_kernel_of_the_corpus_compiles(cubins, monkeypatch, path):
    monkeypatch.syspath_prepend(path.parent)
    __import__(path.stem).custom_kernel((torch.ones(1023), torch.empty(1)))
    assert cubins
