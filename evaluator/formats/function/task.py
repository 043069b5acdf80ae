"""A user's function or Module as a task. Its weights are inputs too, and change from call to call."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ... import attachments, rounding
from ...closeness import copied, difference, is_inexact, pairs, tensors
from ...protocol import Brief, Json, Problem
from ...sandbox import builds
from ...task import Case, Form, Task, label
from . import check, describing, programs, sizes, values
from .portable import describe, flatten_result
from .runner import Runner, in_a_row

SCALES = {"scaled up": 8.0, "scaled down": 0.01}
FEW_ELEMENTS, MORE_DRAWS = (
    1000,
    8,
)  # A small result can be exact by luck, so its error is measured more often.
ADAPTER = (
    "from evolve.evaluator.formats.function.runner import candidate\n\ncustom_kernel = candidate({spec!r})\n"
)
FOR_THE_WORKER = ("name", "original", "embedded", "skeleton", "tree", "constants")


class Function(Task):
    trusted = False
    entry = "_adapter"
    timeout = 120.0
    ranking = "geom"
    ranked_first = True
    tight_loop = True
    seed_bits = 62
    compiled_is_baseline = True

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(device)
        self._problem, self._spec, self.name = problem, problem.spec, problem.name
        self._dims: dict[str, Json] = dict(problem.spec["dims"])
        self.baseline, self.baseline_name = programs.eager(self._spec), "eager PyTorch"
        self.compiled = programs.compiled(self._spec) if self._spec["compile"] else None
        self.shows_memory = bool(self._spec["backward"])
        self._errors: dict[str, dict[str, check.Error]] = defaultdict(dict)  # By case, and by place.
        self._variants: list[Case] = []
        self._facts: Json = {}

    def prepare(self) -> list[str]:
        """Run the original a few times, to learn how it can be judged."""
        self._written = self._examine()
        warnings = self._check_range()
        middle, self._variants = self._spec["timed"][len(self._spec["timed"]) // 2], []
        for variant in self._all_variants():
            if self._is_usable(middle | variant):
                self._variants.append(middle | variant)
            else:
                warnings.append(
                    f"kernels are not checked with {label(variant)}, since the original fails there"
                )
        uses = [case["use"] for case in self._variants if "use" in case]
        self._facts |= {"written": sorted(self._written), "dims": self._dims, "uses": uses}
        self._facts["autocast"] = [name for name in ("bfloat16", "float16") if self._ignores_autocast(name)]
        return warnings

    def tests(self) -> Sequence[Case]:
        return [*sizes.checked(self._dims, self._spec["timed"]), *self._variants]

    def benchmarks(self) -> Sequence[Case]:
        timed: list[Case] = self._spec["timed"]
        return [case or {"sizes": "fixed"} for case in timed]

    def generate(self, case: Case, seed: int) -> Json:
        generator = torch.Generator(self.device).manual_seed(seed)
        calls = [self._call(case, generator) for _ in range(2 if "use" in case else 1)]
        return {"calls": calls} | ({"use": case["use"]} if "use" in case else {})

    def _call(self, case: Case, generator: torch.Generator) -> Json:
        drawn = [
            values.perturb(self._weights[spec["path"]], spec["is_parameter"], generator, "weights" in case)
            if "path" in spec
            else values.draw(spec, case, generator, SCALES.get(case.get("inputs", ""), 1))
            for spec in self._spec["tensors"]
        ]
        if not self._spec["backward"] or case.get("gradients") == "off":
            return {"tensors": drawn}
        wanted = [
            tensor for tensor, spec in zip(drawn, self._spec["tensors"], strict=True) if spec["needs_grad"]
        ]
        for tensor in {"the first": wanted[:1], "all but the first": wanted[1:]}.get(
            case.get("gradients", ""), wanted
        ):
            tensor.requires_grad_()
        cotangents = [
            torch.randn(each.shape, generator=generator, device=self.device).to(each.dtype)
            if each.requires_grad
            else None
            for each in self._outputs(drawn)
        ]
        if not any(each is not None for each in cotangents):
            raise RuntimeError("no output depends on an input that has a gradient. Leave --backward out")
        return {"tensors": drawn, "cotangents": cotangents} | (
            {"backward passes": 2} if "backward" in case else {}
        )

    def _outputs(self, drawn: list[torch.Tensor]) -> list[torch.Tensor]:
        """The original's, for their shapes and for which of them have gradients."""
        spare = [
            each.clone() if index in getattr(self, "_written", range(len(drawn))) else each
            for index, each in enumerate(drawn)
        ]
        flatten_result(self._runner.forward(spare, with_grad=True), outputs := list[torch.Tensor]())
        return outputs

    def reference(self, data: Json) -> Any:
        result = in_a_row([self._runner], data["calls"]) if "use" in data else self._runner(data)
        return tree_map_only(torch.Tensor, torch.Tensor.detach, result)

    def form(self, case: Case) -> Form:
        written = frozenset() if "use" in case else self._written
        return Form(updated=written, compared=written)

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        """Float64 is slow, so the original's rounding error is measured only where it may matter."""
        errors, is_varied = self._errors[label(case)], "inputs" in case or "weights" in case
        if not check.mismatch(output, expected, errors, is_varied):
            return None
        is_small = any(is_inexact(each) and each.numel() < FEW_ELEMENTS for each in tensors(expected))
        for seed in range(MORE_DRAWS if is_small and not errors else 0):
            other = self.generate(case, seed)
            exact = rounding.in_float64(functools.partial(self.reference, other))
            check.measure(self.reference(other), exact, errors)
        check.measure(expected, rounding.in_float64(lambda: self.reference(data)), errors)
        return check.mismatch(output, expected, errors, is_varied)

    def take_faster_baseline(self, eager: Sequence[float], compiled: Sequence[float]) -> None:
        wins = [theirs < ours for ours, theirs in zip(eager, compiled, strict=True)]
        self._facts["eager"] = [
            ours / min(ours, theirs) for ours, theirs in zip(eager, compiled, strict=True)
        ]
        if where := [case for case, won in zip(self._spec["timed"], wins, strict=True) if won]:
            self.baseline = programs.compiled(self._spec, where)
            self.baseline_name = "torch.compile" if all(wins) else "the faster of eager and torch.compile"

    def files(self) -> dict[str, str]:
        spec = {key: self._spec[key] for key in FOR_THE_WORKER if key in self._spec}
        spec["tensors"] = [
            {key: each[key] for key in ("name", "path") if key in each} for each in self._spec["tensors"]
        ]
        return self._problem.files | {f"{self.entry}.py": ADAPTER.format(spec=spec)}

    def brief(self) -> Brief:
        timed = [label(case) for case in self.ranked()]
        return Brief(
            self.name,
            describing.for_a_model(self._spec | {"dims": self._dims}, self.device.type),
            timed[0] if len(timed) == 1 else f"the geometric mean of {len(timed)} shapes",
            self.baseline_name,
            None,
            "function",
            sources=self._spec["excerpts"],
            timed=timed,
            entry_point=programs.entry_point(self._spec),
            facts=self._facts,
        )

    def _examine(self) -> frozenset[int]:
        """Refuse what an op could not reproduce. Returns which tensors the original writes into."""
        call = self.generate(self._spec["timed"][0] | {"gradients": "off"}, 1)["calls"][0]
        before, generators, module = copied(call["tensors"]), rounding.generator_states(), self._runner.module
        versions, attributes = (
            [each._version for each in call["tensors"]],
            module is not None and describe(module),
        )
        result = self._runner.call(call)["output"]
        if rounding.generator_states() != generators:
            raise RuntimeError(
                "it draws random numbers, which a kernel cannot match. Call .eval(), or leave dropout out"
            )
        if module is not None and (describe(module) != attributes or not self._runner.holds(call["tensors"])):
            raise RuntimeError(
                "it assigns to its own attributes. Keep state in buffers, and update those in place"
            )
        tree = flatten_result(result, outputs := list[torch.Tensor]())
        if not outputs or "('unsupported', " in repr(tree):
            raise RuntimeError(
                f"it returns a {type(result).__name__}. Return tensors, alone or in tuples, lists or dicts"
            )
        self._facts = {"result": repr(tree), "outputs": len(outputs)}
        after = zip(call["tensors"], before, versions, strict=True)
        return frozenset(
            i
            for i, (new, old, version) in enumerate(after)
            if new._version != version or difference(new, old)
        )

    def _check_range(self) -> list[str]:
        """Between its examples, a function may have sizes that it cannot take, such as odd ones."""
        if not self._spec["from_examples"] or all(
            map(self._is_usable, sizes.checked(self._dims, self._spec["timed"]))
        ):
            return []
        self._dims = {
            name: {"sizes": sorted({case[name] for case in self._spec["timed"]})} for name in self._dims
        }
        return ["the original fails at some sizes between the examples', so kernels are for their sizes only"]

    def _ignores_autocast(self, dtype: str) -> bool:
        """Whether autocast leaves the original's results as they are, so that a kernel may run under it."""
        data = self.generate(self._spec["timed"][-1], 1)
        with contextlib.suppress(RuntimeError):
            plain = in_a_row([self._runner], data["calls"])
            with torch.autocast(self.device.type, getattr(torch, dtype)):
                cast = in_a_row([self._runner], data["calls"])
            return all(a.dtype == b.dtype and not difference(a, b) for _, a, b in pairs(cast, plain))
        return False

    def _all_variants(self) -> Iterator[Case]:
        specs = self._spec["tensors"]
        if any("float" in spec["dtype"] and "path" not in spec for spec in specs):
            yield from ({"inputs": name} for name in SCALES)
        if any(spec.get("is_parameter") for spec in specs):
            yield {"weights": "with other signs"}
        if self._spec["backward"]:
            yield from ({"gradients": "off"}, {"backward": "twice"})
            if sum(spec["needs_grad"] for spec in specs) > 1:
                yield from ({"gradients": "the first"}, {"gradients": "all but the first"})
        yield from ({"use": "two calls in a row"}, {"use": "two threads"})
        if self.device.type == "cuda":
            yield from ({"use": "two side streams"}, {"use": "a CUDA graph"})

    def _is_usable(self, case: Case) -> bool:
        try:
            data = self.generate(case, 1)
            with _refusing_waits() if case.get("use") == "a CUDA graph" else contextlib.nullcontext():
                self.reference(data)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # noqa: BLE001 - the user's code may raise anything
            return False
        return True

    @functools.cached_property
    def _runner(self) -> Runner:
        sys.path.insert(0, str(builds.unpacked(self._problem.files)))
        return Runner(self._spec)

    @functools.cached_property
    def _weights(self) -> dict[str, torch.Tensor]:
        weights: dict[str, torch.Tensor] = torch.load(
            attachments.path(self._spec["attachments"][0]), self.device, weights_only=True
        )
        return weights


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Code that waits for the GPU cannot be captured in a graph."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
