"""How a user's function or module gets in: from a package, a script or a notebook, or with a clear error."""

import importlib
import json
import linecache
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import judging
import pytest
import torch
from driving import evolve as command
from driving import fenced

import evolve
from evolve import Run, UsageError
from evolve.evaluator import attachments, formats
from evolve.evaluator.formats.function import programs
from evolve.settings import read_config

OPS = """\
import functools

import torch

from .parts import traced, twice

LIMIT = 3.0
x = "an unrelated secret"


def add(x, y):
    return twice(x + y).clamp(max=LIMIT)


@traced
def decorated(x):
    return x + 1


def scaled(x, by):
    return x * by


def in_pairs(x):
    return x.view(-1, 2)


def outer(x):
    return x[:, None] * x


def on_a_gpu(x):
    return x.cuda() + 1


def activated(x, act=torch.tanh):
    return act(x)


def shifted(x, by=torch.ones(4)):
    return x + by


def counted(x):
    return x.numel()


def entropy(p):
    return -(p * p.log()).sum()


def projected(x):
    return linear(x)


def in_place(x):
    return x.mul_(2)


class Counter(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1


tripled = functools.partial(scaled, by=3)
counter, dropout, linear = Counter(), torch.nn.Dropout(), torch.nn.Linear(4, 4)
"""
PARTS = """\
def twice(x):
    return 2 * x


def traced(function):
    def wrapper(*args):
        return function(*args)

    return wrapper
"""
FILES = {
    "src/theirs/__init__.py": "",
    "src/theirs/ops.py": OPS,
    "src/theirs/parts.py": PARTS,
    "src/theirs/unrelated.py": "KEY = 'an unrelated secret'\n",
    "src/theirs/data.txt": "an unrelated secret\n",
    "src/theirs/broken.py": "import torch\nimport not_installed\n",
}
PAIR = "f32[4], f32[4]"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    yield
    forget_the_package()


def forget_the_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "theirs"]:
        del sys.modules[name]


def create(task, gpu="cpu", **options):
    return Run.create(queue_only=True, task=task, gpu=gpu, compile=False, **options)


def cell(source, names=None):
    """Run it as a notebook does, so that its source is only in `linecache`."""
    names, file = names or {"__name__": "__main__"}, f"<cell {hash(source)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    return names


def judged(task, **options):
    """The original as the judge rebuilds it, which must pass its own check."""
    found = judging.examined(formats.find(task, compile=False, **options))
    assert judging.refusal(found, programs.eager(found._spec)) is None
    return found


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("add", {}, r"Describe the arguments of add\(x, y\), as in --args"),
        ("add", {"args": "f32[4]"}, "missing a required argument: 'y'. Give one value"),
        ("add", {"args": "f32[4], f32[4"}, "--args cannot be read: .* as in"),
        ("add", {"args": "f32[4])(f32[4]"}, "not a list of arguments"),
        ("add", {"args": "bf61[4], 1"}, "Did you mean bf16"),
        ("add", {"args": "qint8[4]<3, 1"}, "cannot be drawn"),
        ("add", {"args": "i64[4], 1"}, "needs a bound"),
        ("add", {"args": "u8[4]<300, 1"}, "is no uint8"),
        ("add", {"args": "f32[0], 1"}, "is no size"),
        ("add", {"args": "f32[4], mean"}, "Quote a string"),
        ("add", {"args": "f32[4], {1, 2}"}, "The argument y is a set"),
        ("add", {"args": "x=f32[4], y=1, y=2"}, "a keyword twice"),
        ("add", {"args": "1, 2"}, "is given no tensor"),
        ("add", {"args": "f32[B], 1"}, "Give its sizes, as in --dim B="),
        ("add", {"args": PAIR, "dim": "B=1..4"}, "no shape in --args has"),
        ("add", {"args": "f32[B], 1", "dim": "B=9..4"}, "the smaller first"),
        ("add", {"args": "f32[B], 1", "dim": "B=4,096"}, "one number or several"),
        ("add", {"args": "f32[B], 1", "dim": "B"}, "Give a range as"),
        ("add", {"args": "f32[B,4096], 1", "dim": "B=1..999999999", "gpu": "h100"}, "GiB .* smaller sizes"),
        ("add", {"args": f"f32[{'9' * 400}], 1"}, "Give smaller sizes"),
        ("outer", {"args": "f32[2000000]"}, "on this CPU .* Give smaller sizes"),
        (
            "add",
            {"args": "f32[4], f32[5]"},
            r"fails on --args: .*src/theirs/ops.py, line 12: .* Fix the code",
        ),
        ("add", {"args": "f32[9999,9999], f32[5]", "gpu": "h100"}, "fails on --args: .*ops.py, line 12"),
        ("in_pairs", {"args": "f32[B]", "dim": "B=2..8"}, "fails on --args at B=3"),
        ("add", {"args": "i32[4]<9, 1", "backward": True}, "Leave --backward out"),
        ("in_place", {"args": "f32[4]", "backward": True}, "writes into x, which also needs a gradient"),
        ("add", {"args": PAIR, "allow_input_writes": True}, "Leave --allow-input-writes out"),
        ("activated", {"args": "f32[4]"}, "The argument act is a builtin.* Wrap the code"),
        ("shifted", {"args": "f32[4]"}, "The default of by is a tensor"),
        ("counted", {"args": "f32[4]"}, "Return tensors"),
        ("entropy", {"args": "f32[99]"}, "is NaN on the values drawn.* give examples"),
        ("projected", {"args": "f32[4]"}, "uses the weights in theirs.ops.linear.* a Module that holds"),
        ("dropout", {"args": "f32[4]"}, r"random numbers.* Call .eval\(\)"),
        ("counter", {"args": "f32[4]"}, "Keep state in buffers"),
        ("ad", {"args": PAIR}, "defines no ad. Did you mean add"),
        ("Counter", {"args": PAIR}, "is a class. Give an instance"),
        ("LIMIT", {"args": PAIR}, "is a float. Give a function"),
        ("add", {"examples": []}, "examples is a list"),
        ("add", {"examples": [(torch.ones(4), torch.ones(5))]}, "fails on example 1: .*ops.py, line 12"),
        ("add", {"examples": [(torch.ones(4), 1), (torch.ones(4), 2)]}, "differs from the first in y"),
        ("add", {"examples": [(torch.ones(4), 1), (torch.ones(4).half(), 1)]}, "dtype or the rank of x"),
        ("add", {"examples": [(torch.ones(0), 1)]}, "is empty"),
        ("add", {"examples": [(torch.ones(4), 1)], "dim": "B=4"}, "either examples, or args"),
        ("linear", {"args": "bf16[2,4]", "gpu": "h100"}, "fails on --args: .*dtype"),
        ("theirs.opps:add", {"args": PAIR}, "There is no module theirs.opps"),
        ("src/theirs/opps.py:add", {"args": PAIR}, "There is no file"),
        ("theirs.broken:add", {"args": PAIR}, "No module named 'not_installed' .*broken.py, line 2"),
        ("torch:softmax", {"args": PAIR}, "Wrap it in a function"),
    ],
)
def test_bad_input_gets_a_cause_and_a_remedy_and_leaves_no_run(name, options, message):
    with pytest.raises(UsageError, match=message):
        create(name if ":" in name else f"theirs.ops:{name}", **options)
    assert not list(Path().glob("runs/*"))


def test_a_built_in_task_takes_no_args():
    with pytest.raises(UsageError, match=r"--args is for a function .* Leave it out"):
        create("vectorsum", args="f32[4]")


def test_the_judge_names_the_line_too():
    problem = formats.find("theirs.ops:add", args="f32[4], f32[5]")
    forget_the_package()
    with pytest.raises(UsageError, match=r"ops\.py, line 12: return twice"):
        judging.examined(problem)


def test_a_run_can_be_made_in_inference_mode():
    with torch.inference_mode():
        assert create(torch.nn.Linear(4, 4), examples=[torch.randn(2, 4)], backward=True).candidates


def test_a_runs_weights_are_restored_to_a_new_cache_unless_they_are_damaged(tmp_path, monkeypatch):
    made = create("theirs.ops:linear", args="f32[2,4]")
    problem, (file,) = made._archive.problem, made.folder.glob("*.bin")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "one"))
    attachments.restore(problem, made.folder)
    assert torch.equal(torch.load(attachments.path(file.stem))["bias"], sys.modules["theirs.ops"].linear.bias)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "two"))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(UsageError, match="missing or damaged"):
        made.search(iterations=0)


def test_code_that_needs_a_gpu_is_queued_without_one():
    assert create("theirs.ops:on_a_gpu", "h100", args="f32[4]").candidates


@pytest.mark.parametrize("name", ["decorated", "tripled"])
def test_a_wrapped_function_is_found_by_its_name_or_as_an_object(name):
    by_name = judged(f"src/theirs/ops.py:{name}", args="f32[4]")
    by_object = judged("f", code=getattr(importlib.import_module("theirs.ops"), name), args="f32[4]")
    assert by_name._problem == by_object._problem


def test_a_settings_file_gives_the_same_task_as_options():
    Path("src/run.toml").write_text(
        'task = "theirs/ops.py:add"\nargs = ["f32[B,S]", "y=f32[S]"]\n'
        'dim = ["B=1..9", "S=3,5"]\nbackward = true\n'
    )
    given = create("theirs.ops:add", args="float32[B, S], fp32[S]", dim="B=1..9, S=3,5", backward=True)
    assert create(**read_config(Path("src/run.toml")))._archive.problem == given._archive.problem


def test_the_files_are_named_by_each_command_until_the_first_prompt(caplog):
    def named(step):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "evolve"):
            step()
        return caplog.text.count("Prompts will show code from theirs/ops.py, theirs/parts.py")

    assert named(lambda: create("theirs.ops:add", args=PAIR)) == 1
    assert [named(lambda: Run().ask()) for _ in range(2)] == [1, 0]


NOTEBOOK = """\
import dataclasses, functools
import torch
import torch.nn.functional as F
from torch import Tensor, nn

@dataclasses.dataclass
class Config:
    power: int = 2

class Plain(nn.Tanh):
    pass

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.inner, self.last, self.act = Config(), nn.Linear(4, 4), Plain(), F.gelu

    @property
    def power(self):
        return self.config.power + OFFSET

    def forward(self, x: Tensor) -> Tensor:
        return self.last(helper(self.act(self.inner(x))) ** self.power)

def negated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return -function(*args, **kwargs)
    return wrapper

@negated
def helper(x, by=1.0):
    return x * by + OFFSET

def make(shift):
    def closure(x):
        return helper(x) + shift
    return closure

def plain(x):
    return x + 1

def uses_a_tensor(x):
    return x + TABLE

OFFSET, TABLE = 1, torch.ones(4)
"""


@pytest.mark.parametrize("target", ["Layer()", "helper", "make(0.5)", "functools.partial(helper, by=3.0)"])
def test_a_notebooks_code_is_copied_whole(target):
    code, x = eval(target, cell(NOTEBOOK)), torch.randn(3, 4)
    found = judged("f", code=code, examples=[(x,)])
    weights = list(code.parameters()) if isinstance(code, torch.nn.Module) else []
    assert torch.equal(found.reference({"calls": [{"tensors": [x, *weights]}]})["output"], code(x))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("lambda x: x", "Write it with `def`"),
        ("negated(plain)", "Apply the decorator with @"),
        ("uses_a_tensor", "Pass it as an argument"),
        ("Layer().forward", "Give its Module"),
        ("nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))", "parametrized"),
    ],
)
def test_what_cannot_be_copied_is_refused(target, message):
    with pytest.raises(UsageError, match=message):
        create(eval(target, cell(NOTEBOOK)), examples=[torch.randn(3, 4)])


PRYING = """\
import importlib.util, os
from theirs.parts import twice

assert not importlib.util.find_spec("theirs.unrelated") and not os.path.exists({data!r})


def add(x, y):
    return twice(y + x).clamp(max=3)
"""


def test_a_moved_run_needs_no_package_and_sees_nothing_else(tmp_path, monkeypatch):
    made = create("theirs.ops:add", examples=(torch.randn(64), torch.full([64], 0.987654)), backward=True)
    ticket = made.ask()
    assert "def twice" in ticket.prompt and "LIMIT = 3.0" in ticket.prompt and "0.98" not in ticket.prompt
    made.tell(ticket.id, fenced(PRYING.format(data=str(tmp_path / "src/theirs/data.txt"))), evaluate=False)
    assert sorted(made._archive.problem.files) == ["theirs/__init__.py", "theirs/ops.py", "theirs/parts.py"]
    assert "secret" not in ticket.prompt
    made._store.close()
    shutil.move(made.folder, "moved")
    for name in ("ops", "parts", "__init__"):
        Path(f"src/theirs/{name}.py").unlink()
    forget_the_package()
    (moved := Run("./moved")).search(iterations=0)
    assert [(each.status, each.reason) for each in moved.candidates] == [("ok", None)] * 2


SCRIPT = """\
import json, torch, evolve

class Slow(torch.nn.Linear):
    def forward(self, x):
        for _ in range(300):
            x = x * 1.0
        return super().forward(x)

layer, x = Slow(8, 8), torch.randn(4, 8)
options = {"backward": True, "compile": False, "budget": "80s", "seed_file": "kernel.py"}
fast = evolve.optimize(layer, examples=[(x,)], **options)
matches = torch.allclose(fast(x), layer(x), atol=1e-5)
print(json.dumps([fast.uses_kernel(x), fast.weight is layer.weight, matches]))
"""


def test_a_script_with_no_main_guard_gets_a_faster_module():
    Path("kernel.py").write_text("def forward(self, x):\n    return x @ self.weight.T + self.bias\n")
    Path("train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and json.loads(done.stdout) == [True] * 3, done.stderr
    command("report", "-o", "report.html")
    assert "Peak memory" in Path("report.html").read_text()
    assert re.search(r"Peak memory.*\n  shape=4x8 .* µs +baseline", command("show"))
    assert done.stderr.count("Prompts will show code from your script or notebook") == 1


def test_with_nothing_confirmed_optimize_returns_the_original_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(Run, "search", lambda *_, **__: "the budget is spent")
    returned = evolve.optimize("theirs.ops:linear", examples=[torch.randn(2, 4)], compile=False)
    assert returned is sys.modules["theirs.ops"].linear and Run()._archive.gpu == "cpu"
    assert "linear is returned as it is, since no kernel was confirmed" in caplog.text
