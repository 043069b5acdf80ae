"""From a user's package to an op, by the installed command in a folder of the user's."""

import contextlib
import copy
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import user_package
from driving import saved
from hypothesis import given
from hypothesis import strategies as st
from installing import copy_of_the_project, installed
from user_package import kernel_calls

from evolve.export.op import quoted, runtime
from evolve.export.op_guards import Snapshot

ONLY_SEEDS = "--gpu", "cpu", "--no-compile", "--iterations", "0", "--json"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The function is verified with its gradients, and the module without."""
    folder, copied, venv = map(tmp_path_factory.mktemp, ("project", "copy", "venv"))
    evolve = installed(copy_of_the_project(copied), venv)
    with contextlib.chdir(folder):
        user_package.write(folder)
        task = "--task", "mypkg.ops:swiglu", "--args", "f32[B,64], f32[B,64]", "--backward"
        seed = "--seed-file", saved("k1.py", user_package.SWIGLU)
        document = json.loads(evolve("run", *task, "--dim", "B=2..100", *seed, *ONLY_SEEDS))
        evolve("export")
        task = "--task", "mypkg/ops.py:norm", "--args", "f32[B,64]", "--dim", "B=2..100"
        evolve(
            "run",
            *task,
            "--seed-file",
            saved("k2.py", user_package.NORM),
            "--gpu",
            "cpu",
            "--no-compile",
            "--queue-only",
        )
        with contextlib.chdir(tmp_path_factory.mktemp("another machine")):
            shutil.move(next(folder.glob("runs/norm-*")), "moved")
            evolve(
                "resume",
                "./moved",
                "--gpu",
                "cpu",
                "--iterations",
                "0",
                XDG_CACHE_HOME=str(folder / "cache"),
            )
            evolve("export", "./moved", "--as", "op", "-o", folder / "fast_norm.py")
    ops, function, module = user_package.imported(folder, "fast_swiglu", "fast_norm")
    return SimpleNamespace(
        folder=folder,
        document=document,
        ops=ops,
        swiglu=function.swiglu,
        norm=module.norm,
        doc=function.__doc__,
    )


def drawn(rows, dtype=torch.float32, layout="contiguous"):
    values = torch.randn(2 * rows * 64 + 1, dtype=dtype)
    strides, offset = {
        "contiguous": ((64, 1), 0),
        "unaligned": ((64, 1), 1),
        "transposed": ((1, rows), 0),
        "gapped": ((128, 1), 0),
    }[layout]
    return values.as_strided((rows, 64), strides, offset).detach().requires_grad_()


def with_gradients(function, inputs, weights=()):
    output = function(*inputs)
    cotangent = torch.randn(output.shape[::-1], generator=torch.Generator().manual_seed(0)).T.to(output.dtype)
    return output, torch.autograd.grad(output, [*inputs, *weights], cotangent)


SIZES = st.sampled_from([0, 1, 2, 100, 101]) | st.integers(2, 130)
DTYPES = st.sampled_from([torch.float32] * 4 + [torch.bfloat16, torch.float64])
LAYOUTS = st.sampled_from(["contiguous"] * 5 + ["unaligned", "transposed", "gapped"])


def is_verified(rows, dtype, layout):
    return 2 <= rows <= 100 and dtype == torch.float32 and layout == "contiguous"


@given(rows=SIZES, dtype=DTYPES, layout=LAYOUTS)
def test_a_function_matches_its_original_on_either_path(made, rows, dtype, layout):
    inputs = drawn(rows, dtype), drawn(rows, dtype, layout)
    got, calls = kernel_calls(with_gradients, made.swiglu, inputs)
    torch.testing.assert_close(got, with_gradients(made.ops.swiglu, inputs))
    assert calls == ["forward", "backward"] * is_verified(rows, dtype, layout)
    assert made.swiglu.uses_kernel(*inputs) == bool(calls)
    assert kernel_calls(with_gradients, made.swiglu, inputs)[1] == calls  # A known call takes a shortcut.


@given(rows=SIZES, dtype=DTYPES, layout=LAYOUTS)
def test_a_module_takes_its_gradients_from_the_original(made, rows, dtype, layout):
    layer, inputs = made.ops.Norm().to(dtype), [drawn(rows, dtype, layout)]
    fast = made.norm(layer)
    torch.nn.init.normal_(layer.weight)
    got, calls = kernel_calls(with_gradients, fast, inputs, [fast.weight])
    torch.testing.assert_close(got, with_gradients(layer, inputs, [layer.weight]))
    assert calls == ["forward"] * is_verified(rows, dtype, layout)
    assert fast.uses_kernel(*inputs) == bool(calls)


def test_both_pass_opcheck(made):
    layer = made.norm(made.ops.Norm())
    checks = [(made.swiglu.op, (drawn(8), drawn(8))), (layer.op, (drawn(8), layer.weight, layer.op_handle))]
    for op, arguments in checks:
        outcome, calls = kernel_calls(torch.library.opcheck, op, arguments)
        assert set(outcome.values()) == {"SUCCESS"} and "forward" in calls


@pytest.mark.parametrize(("rows", "uses_kernel"), [(8, True), (200, False)])
def test_it_compiles_as_one_graph(made, rows, uses_kernel):
    layer, inputs = made.ops.Norm(), (drawn(rows), drawn(rows))
    fast = made.norm(layer)
    step = torch.compile(lambda a, b: fast(made.swiglu(a, b=b)), fullgraph=True, backend="aot_eager")
    got, calls = kernel_calls(with_gradients, step, inputs, [layer.weight])
    wanted = with_gradients(lambda a, b: layer(made.ops.swiglu(a, b)), inputs, [layer.weight])
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert calls == ["forward", "forward", "backward"] * uses_kernel


def test_a_compiled_module_follows_its_attributes(made):
    fast, x = made.norm(layer := made.ops.Norm()), drawn(8)
    graphs = []
    step = torch.compile(fast, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert kernel_calls(step, x)[1] == ["forward"]
    layer.eps = 0.5
    torch.testing.assert_close(step(x), layer(x))
    assert "evolve" in graphs[0] and "evolve" not in graphs[-1]


def test_other_arguments_and_attributes_go_to_the_original(made):
    a, b = drawn(8), drawn(8)
    assert kernel_calls(made.swiglu, b=b, a=a, scale=1.0)[1] == ["forward"]
    result, calls = kernel_calls(made.swiglu, a, b, 2.0)
    assert torch.equal(result, made.ops.swiglu(a, b, 2.0)) and not calls
    assert "arguments" in made.swiglu.why_original(a, b, 2.0)
    fast = made.norm(layer := made.ops.Norm())
    assert fast.uses_kernel(a) and list(fast.state_dict()) == ["weight"] and fast.weight is layer.weight
    twin = copy.deepcopy(fast)
    assert twin.uses_kernel(a) and twin.weight is not layer.weight
    torch.compile(layer)  # This marks the module, and changes nothing that it computes.
    assert fast.uses_kernel(a)
    layer.eps = 0.5
    result, calls = kernel_calls(fast, a)
    assert torch.equal(result, layer(a)) and not calls
    assert not twin.eval().uses_kernel(a)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.sizes[0][1].append(3),
        lambda layer: setattr(layer.config, "eps", torch.ones(2)),
        lambda layer: layer[0].eval(),
        lambda layer: layer[0].register_forward_hook(print),
        lambda layer: setattr(layer[0], "bias", None),
    ],
)
def test_a_snapshot_sees_a_change_at_any_depth(change):
    layer = torch.nn.Sequential(torch.nn.Linear(2, 2))
    layer.sizes, layer.config = [(1, [2])], SimpleNamespace(eps=1e-6)
    snapshot = Snapshot(layer)
    layer[0].weight = torch.nn.Parameter(torch.ones(2, 2))
    assert snapshot.holds()
    change(layer)
    assert not snapshot.holds()


def test_threads_autocast_and_transforms(made):
    inputs = [(drawn(rows), drawn(rows)) for rows in range(2, 18)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda pair: made.swiglu(*pair), inputs))
    torch.testing.assert_close(results, [made.ops.swiglu(*pair) for pair in inputs])
    with torch.autocast("cpu"):
        result, calls = kernel_calls(made.swiglu, *inputs[0])
        torch.testing.assert_close(result, made.ops.swiglu(*inputs[0]))
    assert calls == ["forward"]
    batch = torch.randn(3, 8, 64)
    result, calls = kernel_calls(torch.vmap(made.swiglu), batch, batch)
    assert torch.equal(result, made.ops.swiglu(batch, batch)) and not calls


def test_the_run_and_the_docstring_give_each_shape(made):
    assert [case["case"] for case in made.document["cases"]] == ["B=2", "B=16", "B=100"]
    assert made.document["peak_bytes"] >= 3 * 100 * 64 * 4  # The output and two gradients.
    for words in ("CPU", "B=16", "B is any size from 2 to 100", "float32[B, 64]", "floats from about"):
        assert words in made.doc
    assert str(made.folder) not in (made.folder / "fast_swiglu.py").read_text()


def test_an_edited_original_is_used_with_one_warning_and_evolve_is_not_needed(made, tmp_path):
    shutil.copytree(made.folder / "mypkg", "mypkg", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(made.folder / "fast_swiglu.py", tmp_path)
    saved("mypkg/util.py", "def slowly(x):\n    return 2 * x\n")
    script = (
        "import sys; sys.modules['evolve'] = None; import torch; from fast_swiglu import swiglu\n"
        "x = torch.ones(8, 64); swiglu(x, x); print(round(swiglu(x, x)[0, 0].item(), 2))"
    )
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout == "1.46\n" and done.stderr.count("mypkg.util has been edited") == 1


@given(st.text("\\\"'\n\r\0aé\u202e", max_size=12).map(lambda text: text + "\n"))
def test_any_source_survives_quoting(text):
    assert eval(quoted(text)) == text


@pytest.mark.parametrize("name", ["flatten", "all", "tuple", "torch"])
def test_the_name_of_an_op_hides_nothing_from_its_runtime(name):
    exec(
        f"def _runtime():\n{runtime(name)}\n    return flatten\nfound = _runtime()\n{name} = None",
        names := {},
    )
    assert names["found"]((1,), []) == ("tuple", (("int", 1),))
