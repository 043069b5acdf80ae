"""What the judge draws for a definition, and what it accepts."""

import math

import pytest
import torch
from definitions import INTO_BUFFERS, NORM, PAGED, VAR, problem, rows, trace_set
from judging import examined, refusal

from evolve.evaluator import formats
from evolve.evaluator.protocol import UsageError

RIGHT = NORM["reference"].replace("def run", "def right")


def task_of(definition=NORM, workloads=None, write=problem):
    return examined(formats.find(write(definition, workloads or [rows(200)])))


def spoiling(statement):
    lines = ["def run(x, w, eps):", "y, square = right(x, w, eps)", statement, "return y, square"]
    return RIGHT + "\n    ".join(lines)


def unary(body, dtype="float32", write=problem, size=1000, name="x", **workload):
    vector = {"shape": ["n"], "dtype": dtype}
    definition = {"name": "f", "axes": {"n": VAR}, "inputs": {name: vector}, "outputs": {"y": vector}}
    reference = f"import torch\ndef run({name}):\n    return {body}\n"
    return task_of(
        definition | {"reference": reference}, [{"axes": {"n": size}, "inputs": {}} | workload], write
    )


def returning(body):
    return f"import torch\ndef run(x):\n    return {body}\n"


@pytest.mark.parametrize(
    ("program", "said"),
    [
        (NORM["reference"], None),
        (INTO_BUFFERS.replace("fill", "run"), None),
        (RIGHT + "run = lambda *a: dict(zip(['y', 'square'], right(*a)))", None),
        (spoiling("y *= 1.005"), None),
        (spoiling("y *= 1.05"), "in y, "),
        (spoiling("square *= 1.05"), "in square, "),
        (spoiling("y[-1] = 0"), "are far off"),  # That is under 1% of the elements.
        (spoiling("y[0, 0] = torch.nan"), "are not finite"),
        (spoiling("y = y.double()"), "expected (a torch.float32"),
        (spoiling("x += 1"), "writes its input"),
        (spoiling("y = y / w"), "norm parameters=varied"),
        (spoiling("y = vars(run).setdefault('kept', torch.empty_like(y)).copy_(y)"), "two calls in a row"),
        (RIGHT + "run = lambda *a: right(*a)[0]", "the definition's outputs are (y, square)"),
        (RIGHT + "def run(x, w, eps, y, square):\n    y += right(x, w, eps)[0]", "are not finite"),
    ],
)
def test_verdict(program, said):
    found = refusal(task_of(), program)
    assert found is None if said is None else said in found


@pytest.mark.parametrize(
    ("tolerance", "statement", "said"),
    [
        ({"max_rtol": 0.1}, "y *= 1.05", None),
        ({"max_rtol": 0, "max_atol": 1e-4}, "y += 1e-3", "differ by more than 0.0001 + 0 * |expected|"),
        ({"required_matched_ratio": 0.9}, "y[:10] = 0", None),
        ({"required_matched_ratio": 0.9}, "y[:40] = 0", "and 320 may"),
        ({"required_matched_ratio": 0.9, "max_error_cap": 0.1}, "y[:10] = 0", "the cap of 0.1"),
    ],
)
def test_each_workload_has_its_own_tolerance(tolerance, statement, said):
    task = task_of(workloads=[rows(2), rows(200, tolerance=tolerance)])
    found = refusal(task, spoiling(f"if len(x) > 2: {statement}"))
    assert found is None if said is None else said in found
    assert said or "rows=2" in refusal(task, spoiling(statement))


def test_flashinfer_takes_the_larger_bound_and_for_every_element():
    for body, sol_accepts in (("x + 0.009 + 0.009 * x.abs()", True), ("x + 0.1 * (x == x.max())", True)):
        assert (refusal(unary("x + 0"), returning(body)) is None) == sol_accepts
        assert "both 0.01 and 0.01" in refusal(unary("x + 0", write=trace_set), returning(body))


def test_a_tolerance_that_is_wider_than_the_values_passes_no_constant():
    task = unary("x.softmax(0)")
    assert not task.warnings and "are far off" in refusal(task, returning("torch.full_like(x, 1 / len(x))"))


def test_a_result_that_is_only_rounding_error_is_not_far_off():
    assert refusal(unary("(x + 100) - 100 - x"), returning("(x + 64) - 64 - x")) is None


def test_a_reference_that_chooses_may_have_outliers():
    body = "x * (x.topk(1).values > 0)"
    assert refusal(unary(body), returning("x * (x != x.max())")) is None


def test_an_integer_has_no_relative_tolerance():
    assert "+ 0 * |expected|" in refusal(unary("x + 5000", "int32"), returning("x + 5001"))


def test_negative_infinity_needs_leave_in_sol_and_a_warning_in_flashinfer():
    with pytest.raises(UsageError, match="are not finite, here or in the reference"):
        unary("x.relu().log()")
    task = unary("x.relu().log()", tolerance={"allow_negative_inf": True})
    assert refusal(task, task.baseline) is None and "not finite" in refusal(task, returning("x.abs().log()"))
    assert "returns -inf" in unary("x.relu().log()", write=trace_set).warnings[0]


def test_what_the_reference_writes_in_place_is_checked():
    task = unary("x.mul_(2) + 1")
    assert "writes into x" in task.brief().description and refusal(task, task.baseline) is None
    assert "the reference writes into input tensor 0" in refusal(task, returning("x * 2 + 1"))


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("x + torch.rand(())", "draws random numbers"),
        ("x, x", "has a reference that returned (Tensor, Tensor)"),
        ("x[5000]", "in reference, line 3: return x[5000]"),
    ],
)
def test_a_reference_that_cannot_be_judged_is_named(body, said):
    with pytest.raises(UsageError) as error:
        unary(body)
    assert said in str(error.value)


def test_random_indices_are_named_at_the_workload_that_fails():
    listed = [{"axes": {"pages": pages, "used": 50}, "inputs": {}} for pages in (2, 2000)]
    with pytest.raises(UsageError, match=r"(?s)at pages=2, used=50: IndexError.*draws table at random"):
        task_of(PAGED, listed)


def custom(statement=""):
    make = f"""
def make(axes, device):
    {statement}
    return {{"x": torch.rand(axes["width"], axes["rows"]).T, "norm_weight": torch.ones(16), "eps": 0.25}}
"""
    definition = NORM | {"reference": NORM["reference"] + make, "custom_inputs_entrypoint": "make"}
    return task_of(definition, [rows(5) | {"inputs": {name: {"type": "custom"} for name in NORM["inputs"]}}])


def test_custom_inputs_are_fresh_and_keep_their_strides():
    task = custom()
    first, again, other = (task.generate({"rows": 5}, seed)["inputs"] for seed in (1, 1, 2))
    assert (first[0].stride(), first[2]) == ((1, 5), 0.25) and refusal(task, task.baseline) is None
    assert torch.equal(first[0], again[0]) and not torch.equal(first[0], other[0]) and not task.warnings
    assert "could replay its answer" in custom("torch.manual_seed(0)").warnings[0]


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("input_layernorm_weight", lambda t: (t == 1).all()),
        ("norm1_bias", lambda t: (t == 0).all()),
        ("causal_mask", lambda t: (t.tril() == 0).all() and (t[0, 1:] < -1e30).all()),
        ("drop_mask", lambda t: t.unique().tolist() == [0, 1]),
        ("rope_cos", lambda t: t.abs().max() <= 1 and t.mean() > 0.5),
        ("rstd", lambda t: t.min() >= 0.1),
        ("A_cumsum", lambda t: (t.diff() <= 0).all()),
        ("attn_weights", lambda t: torch.allclose(t.sum(-1), torch.ones(()))),
        ("up_proj", lambda t: math.isclose(t.std(), 1 / 8, rel_tol=0.1)),
    ],
)
def test_only_sol_draws_by_the_inputs_name(name, holds):
    square = {"shape": ["64", "64"], "dtype": "float32"}
    definition = {"name": "f", "axes": {}, "inputs": {name: square}, "outputs": {"y": square}}
    definition["reference"] = f"def run({name}):\n    return {name} / 2 + 1"
    for write in (problem, trace_set):
        task = task_of(definition, [{"axes": {}, "inputs": {}}], write)
        assert bool(holds(task.generate(task.ranked()[0], 1)["inputs"][0])) == (write is problem)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bool", "int8", "bfloat16", "float64"])
def test_each_dtype_can_be_drawn_and_compared(dtype):
    task = unary("torch.cat([x[1:], x[:1]])", dtype)
    assert refusal(task, task.baseline) is None and "in y, " in refusal(task, returning("x.clone()"))


def test_float4_is_drawn_in_pairs():
    definition = PAGED | {"inputs": {"x": {"shape": ["64"], "dtype": "float4_e2m1"}}}
    reference = returning("x.view(torch.uint8).view(8, 4).float().sum(0)")
    task = task_of(definition | {"reference": reference}, [{"axes": {}, "inputs": {}}])
    assert refusal(task, reference) is None and "in total, " in refusal(task, returning("torch.ones(4)"))


def test_a_screening_times_six_workloads_and_checks_both_ends():
    task = task_of(workloads=[rows(count) for count in range(24, 0, -1)])
    assert [case["rows"] for case in task.screened()] == [3, 7, 11, 15, 19, 23] and len(task.ranked()) == 24
    assert task.tests()[:2] == [{"rows": 1}, {"rows": 24}]


@pytest.mark.gpu
def test_on_a_gpu():
    task = examined(formats.find(problem(workloads=[rows(200)])), "cuda")
    assert refusal(task, INTO_BUFFERS.replace("fill", "run")) is None
    assert "are far off" in refusal(task, spoiling("y[-1] = 0"))
