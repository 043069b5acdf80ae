"""`evolve profile`: where a step's time goes, and the tasks that it writes."""

import json
import signal
from pathlib import Path

import driving
import pytest
import torch
from in_process import evolve
from user_model import LAYERS, TRAINING, in_this_process, profile, task

from evolve.capture import outcome, process
from evolve.evaluator import formats

SCRIPT = LAYERS + TRAINING
SLOW_BACKWARD = """
class Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        time.sleep(0.03)
        return grad


class SlowBackward(nn.Module):
    def forward(self, x):
        return Late.apply(x)
"""


def script(model, step="model(batch).sum().backward()", more=""):
    return f"{LAYERS}{more}\nmodel, batch = {model}, torch.randn(8, 16)\n\n\ndef step():\n    {step}\n"


def test_like_layers_are_one_task_and_a_library_call_is_left_out():
    rows = profile(SCRIPT)
    assert {name: row["calls"] for name, row in rows.items()} == {
        **dict.fromkeys(["Norm", "Gate", "Linear", "Block"], 2),
        "Sequential": 1,
    }
    assert sum(row["share"] for row in rows.values()) <= 1
    assert min(rows["Norm"]["share"], rows["Gate"]["share"]) > rows["Linear"]["share"]
    assert sorted(path.name[3:] for path in Path("tasks").iterdir()) == ["Gate", "Norm"]
    assert "library" in rows["Linear"]["left_out"] and "--include train:Block" in rows["Block"]["left_out"]

    problem = task("Norm")
    assert problem.spec["worth"] == pytest.approx(rows["Norm"]["gain"]) and problem.spec["backward"]
    assert rows["Norm"]["gain"] < rows["Norm"]["share"] and rows["Norm"]["times_the_floor"] > 10
    assert [(t["name"], t["shape"], t["needs_grad"]) for t in problem.spec["tensors"]] == [
        ("x", [8, 16], True),  # The first of the two layers needs no such gradient, and the second does.
        ("self.weight", [16], True),
    ]
    assert "index" not in problem.spec["module"]["outline"] and "eps" in problem.spec["module"]["outline"]
    assert "optimizer" not in "".join(problem.files.values())  # A judge does not build the model.


def test_layers_that_differ_in_what_they_read_are_two_tasks():
    rows = profile(script("nn.Sequential(Norm(0), Norm(1, eps=0.1), Norm(2))"))
    assert rows["Norm"]["tasks"] == ["01-Norm", "02-Norm_2"]
    assert "eps=0.1" in task("Norm_2").spec["module"]["outline"]


@pytest.mark.parametrize("call", ["model(batch)", "checkpoint(model, batch, use_reentrant=False)"])
def test_the_backward_pass_goes_to_the_layer_that_caused_it(call):
    model = "nn.Sequential(nn.Linear(16, 16), SlowBackward(), nn.Tanh())"
    more = SLOW_BACKWARD + "from torch.utils.checkpoint import checkpoint\n"
    rows = profile(script(model, f"{call}.sum().backward()", more))
    assert rows["SlowBackward"]["backward_us"] > 10 * rows["SlowBackward"]["forward_us"]
    assert all(rows["SlowBackward"]["share"] > 10 * rows[name]["share"] for name in ("Linear", "Tanh"))


def test_inference_keeps_its_strides_and_each_of_its_sizes():
    step = "with torch.inference_mode():\n        [model(torch.randn(rows, 32)[:, 16:]) for rows in (4, 9)]"
    profile(script("Norm(0)", step))
    spec = task("Norm").spec
    assert not spec["backward"] and spec["timed"] == [{"D0": 4}, {"D0": 9}]
    assert spec["tensors"][0]["layout"] == [[1, 0], [0, 16]]


def test_include_adds_a_parent_and_a_function():
    rows = profile(SCRIPT, "--include", "train:Block", "--include", "train.py:swirl")
    assert rows["Block"]["tasks"] == ["01-Block"] and rows["swirl"]["calls"] == 1
    assert task("Block").spec["worth"] > task("Norm").spec["worth"] > 0 < task("swirl").spec["worth"]


def test_a_layer_that_calls_an_included_function_is_still_a_task():
    more = "class Swirl(nn.Module):\n    def forward(self, x):\n        return swirl(x) + 1\n"
    rows = profile(script("Swirl()", "model(batch)", more), "--include", "train:swirl")
    assert rows["Swirl"]["tasks"] and rows["swirl"]["tasks"]


def test_a_layer_that_no_kernel_could_replace_is_left_out_with_the_cause():
    more = """
class Noisy(nn.Module):
    def forward(self, x):
        wait()
        return x + torch.rand_like(x)


class InPlace(nn.Module):
    def forward(self, x):
        wait()
        return x.relu_()


class Cached(nn.Module):
    def forward(self, x, cache):
        wait()
        return x + 1


class Cast(nn.Module):
    def forward(self, x):
        wait()
        return x @ x.T + 1


class Cache:
    pass


cached, cast = Cached(), torch.autocast("cpu", torch.bfloat16)(Cast())
"""
    step = "cast(cached(model(batch), Cache())).sum().backward()"
    rows = profile(script("nn.Sequential(nn.Linear(16, 16), Noisy(), InPlace())", step, more))
    causes = {"Noisy": "random", "InPlace": "out of place", "Cached": "use_cache=False", "Cast": "Autocast"}
    assert all(cause in rows[name]["left_out"] for name, cause in causes.items()), rows
    assert not Path("tasks").exists()


def test_keywords_may_fill_both_named_parameters_and_kwargs():
    more = (
        "class Open(Norm):\n    def forward(self, x, mask=None, **rest):\n        return super().forward(x)\n"
    )
    profile(script("Open(0)", "model(x=batch, flag=True)", more))
    assert task("Open").spec["scalars"] == ["mask = None", "rest['flag'] = True"]


def test_a_constructor_may_use_what_cannot_be_copied():
    more = """
import argparse

options = argparse.ArgumentParser().parse_args()


class Sized(Norm):
    def __init__(self):
        super().__init__(len(vars(options)))
"""
    assert profile(script("Sized()", more=more))["Sized"]["tasks"]


def test_the_table_says_when_no_kernel_will_help_and_when_compile_was_off():
    model = "torch.compile(nn.Linear(16, 16), backend='eager')"
    Path("train.py").write_text(script(model, "time.sleep(0.03)\n    model(batch)"))
    with in_this_process():
        output = evolve("profile", "train:step")
    assert "bound by the CPU" in output and "torch.compile was turned off" in output
    assert "Outside any layer" in output and "No layer is worth a search" in output


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        ("model(batch[:, :3])", (), "fails: RuntimeError"),
        ("batch.sum()", (), "runs no layer"),
        ("torch.empty(1 << 60, dtype=torch.int8)", (), "does not fit in memory"),
        ("model(next(batches))", (), "fails on call 3: StopIteration"),
        ("model(batch)", ("--include", "train:swirl"), "was not seen to call train:swirl"),
        ("model(batch)", ("--include", "train:swril"), "Did you mean swirl?"),
        ("model(batch)", ("--include", "train:GAIN"), "GAIN is a float"),
        ("model(batch)", ("--include", "Block"), "takes MODULE:NAME"),
        ("pass\n\n\ndef step(batch):\n    pass", (), "not a function without arguments"),
    ],
)
def test_bad_input_is_explained_and_earlier_tasks_stay(step, options, message):
    (earlier := Path("tasks/01-Norm/layer.json")).parent.mkdir(parents=True)
    earlier.touch()
    more = "batches = iter(torch.randn(2, 8, 16))\n"
    assert message in profile(script("Gate()", step, more).replace("Gate(),", "Norm(0),"), *options, status=2)
    assert list(Path("tasks").rglob("*")) == [earlier.parent, earlier]


def test_a_second_profile_replaces_the_tasks_and_nothing_else():
    profile(script("Norm(0)"))
    Path("tasks/01-Norm/mine.py").touch()
    profile(script("nn.Sequential(nn.Linear(16, 16), Gate())"))
    assert sorted(map(str, Path("tasks").glob("*/*.[pj]*"))) == [
        "tasks/01-Gate/layer.json",
        "tasks/01-Norm/mine.py",
    ]
    assert "Cannot write tasks in train.py" in evolve("profile", "train.py:step", "-o", "train.py", status=2)
    assert "names no function" in evolve("profile", "train.py", status=2)


def test_a_task_folder_is_read_as_an_editor_saves_it_and_refused_if_damaged(monkeypatch, tmp_path):
    profile(script("Norm(0)"))
    problem, file = task("Norm"), Path("tasks/01-Norm/layer.json")
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert formats.find("tasks/01-Norm/") == problem
    assert not formats.find("tasks/01-Norm", compile=False).spec["compile"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    next(file.parent.glob("*.bin")).write_bytes(b"")
    assert "weights, is missing or damaged" in evolve("run", "--task", "tasks/01-Norm", status=2)
    for text in ("[]", "{", json.dumps({"version": 1, "problem": {"name": "x"}})):
        file.write_text(text)
        assert "is damaged" in evolve("run", "--task", "tasks/01-Norm", status=2)


def test_a_step_that_the_system_kills_gets_a_message():
    Path("train.py").write_text("import os\n\nos.kill(os.getpid(), 9)\n")
    assert "does not fit in memory" in driving.evolve("profile", "train.py:step", status=2)
    assert "Segmentation fault" in process._why_it_ended("train.py:step", -signal.SIGSEGV)


def test_a_sketch_keeps_the_distance_and_shows_one_bad_element():
    exact = torch.randn(300, 1024)
    near, spoilt, broken = exact + 1e-3 * torch.randn_like(exact), exact.clone(), exact.clone()
    spoilt[-1, -1], broken[7, 7] = 1e4, torch.nan
    gaps = [
        outcome.distance(*(outcome.sketch(t).tolist() for t in (x, exact))) for x in (near, spoilt, broken)
    ]
    assert gaps == pytest.approx([1e-3, 1e4 / float(exact.norm()), torch.inf], rel=0.3)


@pytest.mark.gpu
def test_on_a_gpu_the_kernels_of_both_passes_go_to_their_layer():
    model = "nn.Sequential(nn.LayerNorm(4096), nn.Softmax(-1)).cuda()"
    step = "model(torch.randn(16_384, 4096, device='cuda')).square().sum().backward()"
    rows = profile(script(model, step))
    for name in ("LayerNorm", "Softmax"):
        assert (
            rows[name]["forward_us"] > 0 < rows[name]["backward_us"] and rows[name]["times_the_floor"] > 0.5
        )
    assert 0 < sum(row["share"] for row in rows.values()) <= 1
