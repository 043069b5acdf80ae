import functools
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from driving import ROOT, evolve, shown

from evolve import Run
from evolve.evaluator import formats
from evolve.evaluator.codegen.decompositions import decompose
from evolve.evaluator.codegen.tilings import Structure
from evolve.evaluator.formats.base import GENERATED
from evolve.export.op_runtime import load
from evolve.programs import program

HERE = Path(__file__).parent
TASKS = {
    "add_norm": {"args": "f32[B,80], f32[B,80], f32[80]", "dim": "B=1,11"},
    "group_norm_off_centre": {"args": "f16[1,4,8200], f32[4]"},
    "column_statistics": {"args": "f32[300,20]"},
    "softmax_then_sum": {"args": "f32[3,7]"},
    "normed_rotary": {"args": "f32[2,5,3,16], f32[5,16], f32[5,16]"},
    "cross_entropy": {"args": "f32[20,7], i64[20]<7|-100"},
    "by_size": {"args": "f32[B,3]", "dim": "B=2,9,12"},
    "block": {"args": "f32[2,3,8]"},
}


def task(name):
    return f"{HERE}/traced_layers.py:{name}"


@functools.cache
def generated(name, **options):
    problem = formats.find(task(name), **options)
    seeds = formats.get(problem.format).seeds(problem, "h100")
    return problem, {note: source for note, source in seeds.items() if note.startswith(GENERATED)}


def with_last_choices(source):
    return program.with_knobs(
        source, {name: knob.choices[-1] for name, knob in program.knobs(source).items()}
    )


def test_every_structure_passes_the_judges_check_in_the_interpreter():
    pytest.importorskip("triton")
    found = {name: generated(name, **options) for name, options in TASKS.items()}
    assert all(seeds for _, seeds in found.values())
    jobs = {
        (name, note, setting): [asdict(problem), each]
        for name, (problem, seeds) in found.items()
        for note, source in seeds.items()
        for setting, each in (("guessed", source), ("last", with_last_choices(source)))
        if setting == "guessed" or name in ("add_norm", "column_statistics")
    }
    assert {note.removeprefix(GENERATED) for _, note, _ in jobs} >= set(Structure)
    problem, source = jobs["add_norm", GENERATED + Structure.ON_CHIP, "guessed"]
    lines = [*jobs.values(), [problem, source.replace("80.0", "81.0")]]
    done = subprocess.run(
        [sys.executable, HERE / "interpreting.py"],
        input="\n".join(map(json.dumps, lines)),
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert not done.returncode, done.stderr
    *verdicts, spoilt = map(json.loads, done.stdout.splitlines())
    assert dict(zip(jobs, verdicts, strict=True)) == dict.fromkeys(jobs) and spoilt


@pytest.mark.parametrize("name", ["add_norm", "normed_rotary", "cross_entropy"])
def test_a_reduction_is_fused_with_its_neighbours(name):
    for source in generated(name, **TASKS[name])[1].values():
        assert source.count("_launch(kernel_") == 1 + (name == "cross_entropy") and "aten" not in source
        assert not program.knob_warnings(source)


def test_a_group_norm_subtracts_the_mean_before_it_scales():
    weight, bias, x = torch.randn(3, 6, generator=torch.Generator().manual_seed(0))

    def normed(x):
        return decompose(torch.ops.aten.native_group_norm.default, (x, weight, bias, 1, 6, 1, 2, 1e-5), {})[0]

    torch.testing.assert_close(normed(x[None]), torch.group_norm(x[None], 2, weight, bias))
    assert torch.equal(normed(torch.full((1, 6), 100.0)), bias[None])


def test_a_long_row_compiles_to_wide_loads_and_one_read(monkeypatch):
    target = pytest.importorskip("triton.backends.compiler").GPUTarget("cuda", 90, 32)
    gpu = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=gpu))
    _, seeds = generated("group_norm_off_centre", args="bf16[256,4,16384], weight=None")
    module, built = load("long_row", seeds[GENERATED + Structure.PACKED]), []
    module._launch = lambda kernel, grid, warps, *arguments: built.append(
        kernel.warmup(*(each for group in arguments for each in group), num_warps=warps, grid=grid)
    )
    module.group_norm_off_centre(torch.empty(256, 4, 16384, dtype=torch.bfloat16, device="meta"), None)
    (kernel,) = built
    loads = [line for line in kernel.asm["ptx"].splitlines() if "ld.global" in line and "evict_first" in line]
    assert all(".v4.b32" in line for line in loads)
    assert len(loads) * 8 * 32 * kernel.metadata.num_warps == 2 * 16384


def test_a_run_for_a_gpu_starts_from_them_and_a_model_is_not_asked_to_repair_them():
    def seeds(**options):
        run = Run.create(task=task("column_statistics"), args="f32[8,8]", queue_only=True, **options)
        return [each for each in run.candidates if each.note.startswith(GENERATED)]

    (seed,) = seeds(gpu="h100")
    assert seed.knobs and seed.repairs == 0
    assert not seeds(gpu="cpu") and not seeds(gpu="h100", backward=True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("writes_its_input", "writes into an input"),
        ("reads_a_value", "value"),
        ("only_multiplies", "library"),
    ],
)
def test_what_cannot_be_generated_costs_one_line(name, cause, caplog):
    problem = formats.find(task(name), args="f32[4,4]")
    assert list(formats.get(problem.format).seeds(problem, "h100")) == ["the original", "torch.compile"]
    (line,) = caplog.messages
    assert line.startswith(f"No kernels were generated for {name}: ") and cause in line and "\n" not in line


@pytest.mark.gpu
def test_they_pass_on_a_gpu_and_export_as_an_op(monkeypatch):
    arguments = "--args", "bf16[B,4,16384], f32[4]", "--dim", "B=1,100"
    evolve("run", "--task", task("group_norm_off_centre"), *arguments, "--iterations", "0", "--no-compile")
    seeds = [each for each in shown()["candidates"] if each["note"].startswith(GENERATED)]
    assert len(seeds) == 4 and {(each["status"], each["reason"]) for each in seeds} == {("ok", None)}
    evolve("export", "-o", "fast.py")
    monkeypatch.syspath_prepend(HERE)
    fast = load("fast", Path("fast.py").read_text()).group_norm_off_centre
    inputs = torch.randn(100, 4, 16384, device="cuda", dtype=torch.bfloat16), torch.randn(4, device="cuda")
    assert fast.uses_kernel(*inputs)
    expected = load("original", (HERE / "traced_layers.py").read_text()).group_norm_off_centre(*inputs)
    for _ in range(2):  # The second launch does not go through the JIT.
        torch.testing.assert_close(fast(*inputs), expected, rtol=1e-3, atol=1e-3)
