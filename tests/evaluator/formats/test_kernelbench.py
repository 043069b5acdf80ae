"""The KernelBench task: its inputs, its check, and how it builds a candidate."""

import runpy
import sys

import pytest
import torch

from evolve.evaluator import formats
from evolve.evaluator.formats.kernelbench.task import OWN
from evolve.evaluator.judge.trial import Trial
from evolve.evaluator.protocol import Fault, Problem

SOURCE = """\
import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self, width):
        super(Model, self).__init__()
        self.layer = {layer}

    def forward(self, x, y=None):
        return {forward}


def get_inputs():
    a = torch.rand(32, 32)
    return [{inputs}]


def get_init_inputs():
    return [32]
"""
SIGNED = {"inputs": "signed"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make(forward, inputs="a", layer="None", device="cpu"):
    source = SOURCE.format(forward=forward, inputs=inputs, layer=layer)
    task = formats.load(Problem("mine", "kernelbench", {"reference.py": source}), torch.device(device))
    task.warnings = task.prepare()
    return task


def verdict(task, case, kernel):
    data = task.generate(case, 2**62 + 1)
    return task.mismatch(case, data, kernel(*data), task.reference(data))


@pytest.fixture
def build(tmp_path, monkeypatch):
    """The `custom_kernel` that a worker would call."""
    monkeypatch.syspath_prepend(tmp_path)

    def built(task, program):
        for name, text in (task.files() | {"submission.py": program}).items():
            (tmp_path / name).write_text(text)
        for name in ("submission", "reference"):
            sys.modules.pop(name, None)
        return runpy.run_path(str(tmp_path / f"{task.entry}.py"))["custom_kernel"]

    yield built
    sys.modules.pop("submission", None)


def test_the_brief_runs_none_of_the_file():
    source = "raise SystemExit('ran')\n"
    task = formats.load(Problem("mine", "kernelbench", {"reference.py": source}), torch.device("cuda"))
    brief = task.brief()
    assert (brief.format, brief.leaderboard, brief.sources) == ("kernelbench", None, {"reference.py": source})
    assert "ModelNew" in brief.description


@pytest.mark.parametrize("device", DEVICES)
def test_inputs_follow_the_seed_and_lie_on_the_device(device):
    for inputs in ("a, 3.5", "torch.from_numpy(a.numpy()), 3.5"):  # The second needs the CPU.
        task = make("x * y", inputs, device=device)
        for case in (OWN, SIGNED):
            (first, scalar), again, other = (task.generate(case, seed) for seed in (1, 1, 2))
            assert (first.device.type, first.dtype, scalar) == (device, torch.float32, 3.5)
            assert torch.equal(first, again[0]) and not torch.equal(first, other[0])
            assert bool(first.min() < -1) == (case == SIGNED)


def test_zeros_and_a_constant_fail_where_kernelbench_passes_them():
    task = make("x.softmax(1)", "torch.rand(2, 100_000)")
    data = task.generate(OWN, 1)
    for constant in (0, 1e-5):
        assert torch.allclose(task.reference(data), torch.full_like(data[0], constant), 1e-4, 1e-4)
        assert "elements differ" in verdict(task, OWN, lambda x, c=constant: torch.full_like(x, c))
    assert verdict(task, OWN, lambda x: (x.double().exp() / x.double().exp().sum(1, True)).float()) is None
    assert verdict(make("x.mean() * 1e-6"), OWN, lambda x: torch.zeros(()))


def test_whatever_passes_also_passes_kernelbench():
    task, verdicts = make("x"), set()
    for value in (0.0, 1e-3, 1.0, -7.0, 1e4):
        expected = torch.tensor([value, 50.0])
        for share in torch.linspace(-1.02, 1.02, 205):
            output = expected + torch.tensor([share * 1e-4 * (1 + abs(value)), 0])
            passed = task.mismatch(OWN, [expected], output, expected) is None
            verdicts.add(passed)
            assert not passed or torch.allclose(expected, output, 1e-4, 1e-4)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("forward", "shortcut"),
    [
        ("x.relu()", lambda x: x),
        ("F.hardtanh(x)", lambda x: x),
        ("F.leaky_relu(x)", torch.relu),
        ("F.hardsigmoid(x)", lambda x: x / 6 + 0.5),
        ("x / x.abs().mean(1, True)", lambda x: x / x.mean(1, True)),
    ],
)
def test_signed_inputs_catch_what_holds_only_between_0_and_1(forward, shortcut):
    task = make(forward, "torch.rand(64, 64)")
    assert verdict(task, OWN, shortcut) is None and verdict(task, SIGNED, shortcut)


def test_signed_inputs_allow_tf32():
    task = make("x @ y", "torch.rand(128, 4096), torch.rand(4096, 128)")
    assert verdict(task, SIGNED, lambda x, y: x.half().float() @ y.half().float()) is None  # As many bits.
    assert verdict(task, SIGNED, lambda x, y: x[:, 1:] @ y[1:])


@pytest.mark.parametrize("device", DEVICES)
def test_signed_inputs_keep_their_structure(device):
    def signed(forward, inputs):
        return make(forward, inputs, device=device).generate(SIGNED, 1)

    x, y = signed("x @ y", "a + a.T, a.triu()")
    assert x.min() < 0 and y.min() < 0 and torch.equal(x, x.T) and torch.equal(y, y.triu())
    x, y = signed("x.log() * y", "a.softmax(1), torch.rand(32).sign()")
    assert x.max() > 0.3 and torch.allclose(x.sum(1), y.abs())
    x, y = signed("F.cross_entropy(x, y)", "a, (torch.rand(32) * 32).long()")
    assert x.min() < 0 and y.dtype == torch.int64 and 0 <= y.min() < y.max() < 32
    x, y = signed("x * y", "a, torch.rand(32) > 0.5")
    assert y.dtype == torch.bool and set(y.tolist()) == {0, 1}
    assert signed("x.masked_fill(y, 0)", "a, a > 0.5")[1].dtype == torch.bool


@pytest.mark.parametrize(
    ("forward", "inputs", "is_signed"),
    [
        ("x.log()", "a", [False]),
        ("x * y.sqrt()", "a, torch.rand(32)", [True, False]),
        ("x / x.sum(1, True)", "torch.rand(4096, 32)", [False]),
        ("x.cumprod(1)", "torch.rand(4, 8192)", [True]),
        ("F.binary_cross_entropy(x, y)", "a, torch.rand(32, 32)", [False, False]),
    ],
)
def test_an_input_is_signed_only_if_the_answer_stays_finite_and_stable(forward, inputs, is_signed):
    task = make(forward, inputs)
    data = task.generate(SIGNED if any(is_signed) else OWN, 1)
    assert [bool(x.min() < 0) for x in data] == is_signed and task.reference(data).isfinite().all()
    assert ("sign" in str(task.warnings)) != all(is_signed)


def test_a_reference_that_works_in_place_spoils_no_input():
    task = make("y + x.relu_()", "a, torch.rand(32)")
    assert task.form(OWN).updated == {0} and not make("x.relu()").form(OWN).updated
    (trial := Trial(task, SIGNED)).restore()
    assert trial.data[0].min() < 0


def test_nested_outputs():
    task = make("x + 1, {'top': x.argmax(1), 'sum': float(x.sum())}, None")
    assert (
        verdict(task, OWN, lambda x: (x + 1, {"sum": float(x.double().sum()), "top": x.argmax(1)}, None))
        is None
    )
    wrong = verdict(task, OWN, lambda x: (x + 1, {"sum": float(x.sum()), "top": x.argmin(1)}, None))
    assert wrong.startswith("in output[1]['top'], ")
    assert "['sum']" in verdict(task, OWN, lambda x: (x + 1, {"sum": 0.0, "top": x.argmax(1)}, None))


def test_a_fault_of_the_file_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        make("x", "1 / 0")
    with pytest.raises(ZeroDivisionError):
        make("1 / 0")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", ["Linear(width, 8)", "BatchNorm1d(width)", "Dropout(0.5)"])
def test_the_baseline_passes_call_after_call(build, layer, device):
    task = make("self.layer(x)", layer=f"torch.nn.{layer}", device=device)
    kernel = build(task, task.baseline)
    for case in (SIGNED, OWN, OWN):
        assert verdict(task, case, lambda *data: kernel(data)) is None


def test_a_model_is_built_as_kernelbench_builds_it():
    layer = "torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.BatchNorm1d(8))"
    task = make("self.layer(x)", layer=layer)
    torch.manual_seed(42)
    model = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.BatchNorm1d(8))
    data = task.generate(OWN, 1)
    assert torch.equal(task.reference(data), model(*data)) and not task.reference(data).requires_grad


def test_a_candidate_stands_alone_and_defines_model_new(build):
    with pytest.raises(Fault, match="no class ModelNew") as caught:
        build(make("x"), "def custom_kernel(data): ...\n")
    assert caught.value.status == "compile_error"
    with pytest.raises(ModuleNotFoundError, match="reference"):
        build(make("x"), "from reference import Model as ModelNew\n")
