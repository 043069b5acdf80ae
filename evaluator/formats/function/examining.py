"""Runs the original to learn what it does, and to refuse early what no op could reproduce."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ... import attachments, rounding
from ...closeness import copied, difference, is_inexact, tensors
from ...protocol import Json, Problem, UsageError
from ...sandbox import builds
from ...task import Case, label
from . import code, loading, sizes, values
from .inputs import Inputs, Unsupported
from .portable import describe, flatten_result, order_of, shape_at, strides_for
from .runner import Runner

MOST_BYTES = 256 << 30  # No GPU has more.
NAN_DRAWS = 8  # One draw may give NaN by chance, as when every label is ignored.
COPIES = 16  # Of a case's tensors, among the judge, its check in float64 and the workers.
SMALL = 1 << 16  # Bytes of arguments whose results surely fit.
QUICK_ARGUMENTS, QUICK_TENSORS = 1 << 20, 1 << 24  # Bytes that a CPU handles at once, in any dtype.
ABOUT_THE_DEVICE = re.compile(r"cuda|gpu|cpu|nvidia|triton|device|meta|not ?implemented", re.IGNORECASE)


def behaviour(original: Runner, inputs: Inputs, case: Case) -> Json:
    """The form of the original's result, and which tensors it writes into. `inputs` is told those."""
    call = inputs.generate(case | {"gradients": "off"}, 1)["calls"][0]
    given, module = call["tensors"], original.module
    before, versions = copied(given), [each._version for each in given]
    generators, attributes = rounding.generator_states(), None if module is None else describe(module)
    result = original.call(call)["output"]
    if rounding.generator_states() != generators:
        raise Unsupported(
            "it draws random numbers, which a kernel cannot match. Call .eval(), or leave dropout out"
        )
    if module is not None and (describe(module) != attributes or not original.holds(given)):
        raise Unsupported(
            "it assigns to its own attributes. Keep state in buffers, and update those in place"
        )
    tree = flatten_result(result, outputs := list[torch.Tensor]())
    if not outputs or "('unsupported', " in repr(tree):
        raise Unsupported(
            f"its result, of type {type(result).__name__}, is not made of tensors. Return tensors, alone "
            "or in tuples, lists or dicts. If it only works in place, return what it writes into"
        )
    inputs.written = frozenset(
        index
        for index, tensor in enumerate(given)
        if tensor._version != versions[index] or difference(tensor, before[index])
    )
    others = (inputs.generate(case | {"gradients": "off"}, seed) for seed in range(2, 2 + NAN_DRAWS))
    if _has_only_nan(result) and all(_has_only_nan(original(data)) for data in others):
        raise Unsupported(
            "its result is NaN on the values drawn, so a wrong kernel would pass. --args draws normal "
            "values, of both signs: give examples with real ones to evolve.optimize"
        )
    return {
        "result": repr(tree),
        "outputs": len(outputs),
        "written": sorted(inputs.written),
        "has_integer_output": not all(map(is_inexact, outputs)),
    }


def memory_of_outputs(original: Runner, inputs: Inputs, case: Case) -> Json:
    """The layout of each output, and which of them the original saves for its backward pass."""
    call, saved = inputs.generate(case, 1)["calls"][0], list[torch.Tensor]()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.detach()), lambda _: _):
        flatten_result(
            original.forward(call["tensors"], "cotangents" in call), outputs := list[torch.Tensor]()
        )
    addresses = {each.untyped_storage().data_ptr() for each in saved}
    return {
        "output_orders": [order_of(values.layout_of(each)) for each in outputs],
        "saved_outputs": [
            i for i, each in enumerate(outputs) if each.untyped_storage().data_ptr() in addresses
        ],
    }


def _has_only_nan(result: Any) -> bool:
    """In any one of its tensors."""
    return any(is_inexact(each) and each.numel() and each.isnan().all() for each in tensors(result))


def ignores_autocast(compute: Callable[[], Any], device: torch.device, dtype: torch.dtype) -> bool:
    with contextlib.suppress(RuntimeError):
        plain = compute()
        with torch.autocast(device.type, dtype):
            cast = compute()
        both = zip(tensors(cast), tensors(plain), strict=True)
        return all(a.dtype == b.dtype and not difference(a, b) for a, b in both)
    return False


def try_out(problem: Problem, gpu: str) -> None:
    """On this CPU, before there is a run. What may not fail on the run's device is left to the judge."""
    spec, paths = problem.spec, list(sys.path)
    sys.path.append(str(builds.unpacked(problem.files)))
    case, *larger = sorted(spec["timed"], key=lambda each: sizes.bytes_at(spec, each))
    is_like_the_judge = gpu == "cpu"
    try:
        with (
            torch.inference_mode(False),
            torch.random.fork_rng(devices=[]),
            contextlib.redirect_stdout(sys.stderr),
        ):
            check_memory(spec, original := Runner(spec), gpu == "cpu")
            if _is_quick(spec, original, case):
                behaviour(original, inputs := Inputs(spec, original, torch.device("cpu")), case)
                others = [] if spec["from_examples"] else larger + sizes.checked(spec["dims"], spec["timed"])
                cases = [case, *(each for each in others if sizes.bytes_at(spec, each) <= SMALL)]
                for case in cases:
                    original(inputs.generate(case, 1))
            elif not spec["from_examples"]:
                is_like_the_judge = False
                _without_values(spec, original, case)
    except UsageError:
        raise
    except Unsupported as error:
        raise UsageError(f"{problem.name} cannot be optimized: {error}.") from None
    except Exception as error:  # noqa: BLE001 - the user's code may raise anything
        if is_like_the_judge or not _may_depend_on_the_device(error, spec):
            raise _failure(problem, case, error) from None
    finally:
        sys.path[:] = paths


def _is_quick(spec: Json, original: Runner, case: Case) -> bool:
    weights = sum(attachments.path(digest).stat().st_size for digest in spec.get("attachments", ()))
    return (
        sizes.bytes_at(spec, case) <= QUICK_ARGUMENTS
        and max(weights, _largest_tensor(spec, original, case)) <= QUICK_TENSORS
    )


def _may_depend_on_the_device(error: Exception, spec: Json) -> bool:
    """It does if it speaks of one, if the code does, or if it arose in a library other than torch."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    known = {"evolve", "torch", spec["embedded"], *filter(code.is_own, packages)}
    return bool(
        ABOUT_THE_DEVICE.search(f"{type(error).__name__}: {error}")
        or re.search(r"cuda|triton|is_cpu|device\.type", "".join(spec["excerpts"].values()))
        or packages - known
    )


def _failure(problem: Problem, case: Case, error: Exception) -> UsageError:
    where = f" at {label(case)}" if case else ""
    if problem.spec["from_examples"]:
        given, remedy = "fresh values like its examples'", "Fix the code, so that it takes any such values."
    else:
        given, remedy = "--args", "Fix the code, or --args and --dim."
    return UsageError(f"{problem.name} fails on {given}{where}: {loading.explain(error)}. {remedy}")


def check_memory(spec: Json, original: Runner, on_cpu: bool) -> None:
    """A GPU that runs out of memory raises an error, but on a CPU the system would kill the process."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // COPIES if on_cpu else MOST_BYTES
    case = max(spec["timed"], key=lambda each: sizes.bytes_at(spec, each))
    needed = sizes.bytes_at(spec, case)
    if on_cpu and needed <= limit:
        needed = max(needed, _largest_tensor(spec, original, case))
    if needed > limit:
        raise UsageError(
            f"{spec['name']} needs tensors of {min(needed, 1 << 100) / 2**30:.3g} GiB"
            f"{f' at {label(case)}' if case else ''}, and the limit {'on this CPU ' * on_cpu}is "
            f"{limit / 2**30:.3g} GiB. Give smaller sizes."
        )


def _largest_tensor(spec: Json, original: Runner, case: Case) -> int:
    """In bytes, among those that the original makes, as far as it runs without values."""
    seen = [0]

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            seen.extend(each.untyped_storage().nbytes() for each in tensors(result))
            return result

    if sizes.bytes_at(spec, case) > SMALL:
        with contextlib.suppress(Exception), Watch():
            _without_values(spec, original, case)
    return max(seen)


def _without_values(spec: Json, original: Runner, case: Case) -> None:
    def empty(tensor: Json) -> torch.Tensor:
        shape = shape_at(tensor["shape"], case)
        return torch.empty_strided(
            shape, strides_for(shape, tensor["layout"]), dtype=getattr(torch, tensor["dtype"])
        )

    with torch.device("meta"):
        original.forward([empty(each) for each in spec["tensors"]], with_grad=False)
