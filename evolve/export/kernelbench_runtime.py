"""Runs a KernelBench solution, which builds weights of its own, for a `Model`. An export holds a copy."""

import contextlib
import threading
import types
import warnings
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..evaluator.formats.function.portable import flatten, flatten_result, table_of, unflatten, with_tensors
from ..evaluator.formats.kernelbench.models import constructor_arguments
from .op_guards import Guards, Module, Tensors, flags_set_to, is_on_side_stream, matmul_flags
from .op_runtime import FastOp, load

TOLERANCE = 0.02  # Of an element plus the standard deviation, as in the judge's check on varied weights.
PIECE = 1 << 24  # The elements that are compared at once.
COUNTER = "num_batches_tracked"  # The one buffer that the judge lets a solution neglect.
SEED = 42  # KernelBench's.


class ExactGuards(Guards):
    """A problem has one shape, and the judge tries a solution only on the default stream."""

    def key(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """No call takes a shortcut, since its path also depends on the stream, the flags and the weights."""

    def of_values(self, module: Module, tensors: Tensors) -> str | None:
        if reason := super().of_values(module, tensors):
            return reason
        if not tensors[0].is_cuda:
            return None
        if is_on_side_stream():
            return "the call is on a side stream, or is being captured in a CUDA graph"
        flags = matmul_flags()
        is_alike = flags and [flags[0] != "highest", flags[1]] == self.verified["tf32"]
        return None if is_alike else "PyTorch's TF32 flags differ"

    def _of_tensors(self, tensors: Tensors) -> str | None:
        verified, device = self.verified, tensors[0].device
        found = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        if found != verified["device"] or any(tensor.device != device for tensor in tensors):
            return f"the tensors are not all on one {verified['device']}"
        for tensor, (name, dtype, shape, strides, _) in zip(tensors, verified["tensors"], strict=True):
            if tensor.dtype != getattr(torch, dtype) or list(tensor.shape) != shape or tensor.is_conj():
                return f"{name} is not {dtype}{shape}"
            steps = zip(shape, tensor.stride(), strides, strict=True)
            if tensor.data_ptr() % 16 or any(size > 1 and got != wanted for size, got, wanted in steps):
                return f"{name} has other strides, or is not aligned to 16 bytes"
        return None if verified["gains"] else "the original is faster"


class Solution:
    """A built solution. Each call lends it the `shared` tensors, and it keeps its own form of the others."""

    def __init__(
        self, model: Any, verified: dict[str, Any], built: dict[int, torch.Tensor], shared: list[int]
    ) -> None:
        """`built` has the weights of a `Model` from the same random numbers, by their place in a call."""
        self.model, self.verified, self.flags = model, verified, matmul_flags()
        self.names = {index: verified["tensors"][index][0] for index in built}
        self.fixed = {index: tensor for index, tensor in built.items() if index not in shared}
        own = _tensors_of(model)
        self.slots = {
            i: _slot(model, self.names[i]) for i in shared if _same(own.get(self.names[i]), built[i])
        }
        self.counts: dict[int, int] = {}  # What it fails to add to each COUNTER.
        self.reuses_outputs = False

    def __call__(self, tensors: Tensors) -> Any:
        for index, (table, name) in self.slots.items():
            table[name] = tensors[index]
        with torch.no_grad(), flags_set_to(self.flags):
            result = self.model(*unflatten(self.verified["tree"], iter(tensors))[0])
            for index, count in self.counts.items():
                tensors[index].add_(count)
            return tree_map_only(torch.Tensor, torch.clone, result) if self.reuses_outputs else result

    def why_stale(self, tensors: Tensors) -> str | None:
        """Contents are compared, since a write through `.data` changes neither address nor version."""
        for index, built in self.fixed.items():
            if not torch.equal(tensors[index], built):
                return f"{self.names[index]} differs from the one that the kernel was built with"
        return None

    def holds_other_floats(self) -> bool:
        """Any might be a transposed or folded copy of a parameter."""
        known = {id(table[name]) for table, name in self.slots.values()}
        own = _tensors_of(self.model)
        known |= {id(own.get(self.names[index])) for index in self.fixed}
        held = tree_leaves([vars(part) | {"_modules": None} for part in self.model.modules()])
        return any(torch.is_tensor(t) and t.is_floating_point() and id(t) not in known for t in held)

    def confirm(self, module: torch.nn.Module, sample: Tensors) -> bool:
        """Compare it with the original, then after its parameters change in place, then on other tensors."""
        first, last = [tensor.clone() for tensor in sample], list[torch.Tensor]()
        lacking = (self.names.keys() & self.verified["written"]) - self.slots.keys()
        if not all(self.names[index].endswith(COUNTER) for index in lacking) or not self._agrees(
            module, first, last
        ):
            return False
        for index, tensor in enumerate(first):
            if index not in self.names:
                tensor.copy_(sample[index])
            elif index in self.slots and index not in self.verified["written"] and tensor.is_floating_point():
                scale = tensor.abs().mean() if tensor.squeeze().dim() > 1 else 0.3
                tensor.data.add_(torch.randn_like(tensor) * scale)
        return self._agrees(module, first, last) and self._agrees(module, [t.clone() for t in sample], last)

    def _agrees(self, module: torch.nn.Module, tensors: Tensors, last: list[torch.Tensor]) -> bool:
        """`last` keeps the previous outputs alive, so the same address again means a reused buffer."""
        copies, outputs, expected = [t.clone() for t in tensors], list[torch.Tensor](), list[torch.Tensor]()
        twin = with_tensors(module, {name: copies[index] for index, name in self.names.items()})
        with _generators_kept(tensors[0].device), flags_set_to(self.verified["flags"]):
            flatten_result(twin.forward(*unflatten(self.verified["tree"], iter(copies))[0]), expected)
        if flatten_result(self(tensors), outputs) != self.verified["result"]:
            return False
        self.reuses_outputs |= any(a.data_ptr() == b.data_ptr() for a in outputs for b in last)
        last[:] = outputs
        for index, name in self.names.items():
            if name.endswith(COUNTER) and (count := int(copies[index] - tensors[index])):
                self.counts[index] = count
                tensors[index].add_(count)
        return all(map(_is_close, [*outputs, *tensors], [*expected, *copies]))


class ModelOp(FastOp):
    def __init__(self, verified: dict[str, Any], kernel_source: str, problem: types.ModuleType) -> None:
        super().__init__(verified, kernel_source, None)
        self.guards, self.problem, self.turn = ExactGuards(verified), problem, threading.RLock()
        self.programs: dict[torch.device, Any] = {}  # The solution's class, and the flags that its file sets.
        self.origins = weakref.WeakKeyDictionary[Any, torch.Tensor]()  # The generator's state at each build.
        self.solutions = weakref.WeakKeyDictionary[Any, dict[torch.device, Solution | str]]()

    def model(self, args: tuple[Any, ...], kwargs: dict[str, Any], rewrap: Any) -> torch.nn.Module:
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.nn.Module):
            return self.wrap(args[0], rewrap)
        origin = torch.get_rng_state()
        self.origins[module := self.problem.Model(*args, **kwargs)] = origin
        return self.wrap(module, rewrap)

    def _why_not(self, module: Module, tensors: Tensors, is_compiling: bool) -> str | None:
        if self.verified["setup"]["is_random"] and (
            is_compiling or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        ):
            return "the model draws random numbers, which a backward pass could not repeat"
        if is_compiling:
            return super()._why_not(module, tensors, True)
        assert module is not None
        if reason := self.guards.of_values(module, tensors):
            return reason
        with self.turn, torch.utils._python_dispatch._disable_current_modes():
            known, device = self.solutions.setdefault(module, {}), tensors[0].device
            if device not in known:
                known[device] = self._prepare(module, device)
        return found if isinstance(found := known[device], str) else found.why_stale(tensors)

    def _kernel(self, module: Module, device: torch.device) -> Any:
        def kernel(*args: Any) -> Any:
            self._gather(module, args, {}, tensors := list[torch.Tensor]())
            return self._solve(module, tensors)

        return kernel

    def _run(self, tensors: Tensors, handle: int, use_kernel: bool) -> list[torch.Tensor]:
        if not use_kernel or self._why_not(self.modules[handle], tensors, False):
            return super()._run(tensors, handle, False)
        flatten_result(self._solve(self.modules[handle], tensors), outputs := list[torch.Tensor]())
        return outputs

    def _solve(self, module: Module, tensors: Tensors) -> Any:
        solution = self.solutions[module][tensors[0].device]
        assert isinstance(solution, Solution)
        with self.turn:
            return solution(tensors)

    def _prepare(self, module: torch.nn.Module, device: torch.device) -> Solution | str:
        """The solution for this module, or why there is none. The caller's state is left as it was."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            _generators_kept(device),
            flags_set_to(matmul_flags()),
        ):
            try:
                if solution := self._confirmed(module, device):
                    return solution
                reason = "the kernel's outputs or buffers differ from this model's"
            except Exception as error:  # noqa: BLE001 - such as a missing compiler
                reason = f"the kernel fails here: {error!r}"
        warnings.warn(f"The original runs, since {reason}.", stacklevel=2)
        return reason

    def _confirmed(self, module: torch.nn.Module, device: torch.device) -> Solution | None:
        """One that follows the module's parameters, or else one for those that it was built with."""
        verified: dict[str, Any] = {**self.verified, "flags": matmul_flags()}
        original, inputs = self._build(self.problem.Model, module, device), self._inputs(device)
        weights = [_tensors_of(original)[".".join(path)] for path in verified["weights"]]
        built = {index: tensor.detach() for index, tensor in enumerate(weights, len(inputs))}
        state, sample = [index for index in built if index in verified["written"]], [*inputs, *built.values()]
        parameters = [
            i for i, each in enumerate(weights, len(inputs)) if isinstance(each, torch.nn.Parameter)
        ]
        if device not in self.programs:
            program = load(f"{verified['op']}_{device.index or 0}", self.kernel_source)
            self.programs[device] = program.ModelNew, matmul_flags()
        kind, flags = self.programs[device]
        with flags_set_to(flags):
            if parameters:
                live = Solution(self._build(kind, module, device), verified, built, state + parameters)
                with contextlib.suppress(Exception):  # A fault that is not due to the lending recurs below.
                    is_alike = live.slots.keys() >= set(parameters) and not live.holds_other_floats()
                    if is_alike and live.confirm(module, sample) and not live.holds_other_floats():
                        return live
                del live
            frozen = Solution(self._build(kind, module, device), verified, built, state)
        return frozen if frozen.confirm(module, sample) else None

    def _build(self, kind: Any, module: torch.nn.Module, device: torch.device) -> Any:
        """As the judge builds a model, but from the random numbers that `module` was built from, if known."""
        setup = self.verified["setup"]

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, dtype if tensor.dtype == torch.float32 else None)

        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(setup["precision"], torch.float32)
        with torch.device("cpu"):
            torch.default_generator.manual_seed(SEED)
            args, kwargs = tree_map_only(torch.Tensor, cast, constructor_arguments(self.problem))
            torch.set_rng_state(self.origins.get(module, torch.Generator().manual_seed(SEED).get_state()))
            model = kind(*args, **kwargs)
        model = model.to(device, dtype) if setup["casts_all"] else model._apply(cast)
        for part in model.modules() if setup["moves_attributes"] else ():
            vars(part).update({k: cast(held) for k, held in vars(part).items() if type(held) is torch.Tensor})
        return model

    def _inputs(self, device: torch.device) -> list[torch.Tensor]:
        """The problem's own. A caller's first inputs may be zeros, on which any weights would agree."""
        try:
            with device:
                drawn = self.problem.get_inputs()
        except (TypeError, ValueError, RuntimeError):  # The file was written to draw on the CPU.
            drawn = self.problem.get_inputs()
        flatten(drawn, inputs := list[torch.Tensor]())
        return [each.detach().to(device, dtype) for each, dtype in zip(inputs, self.dtypes, strict=False)]


def _tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}".removeprefix("."): held
        for path, part in model.named_modules(remove_duplicate=False)
        for name, held in (part._parameters | part._buffers | vars(part)).items()
        if isinstance(held, torch.Tensor)
    }


def _slot(model: torch.nn.Module, path: str) -> tuple[dict[str, Any], str]:
    owner, _, name = path.rpartition(".")
    return table_of(model.get_submodule(owner), name), name


def _same(own: torch.Tensor | None, built: torch.Tensor) -> bool:
    if own is None or (own.dtype, own.device, own.stride()) != (built.dtype, built.device, built.stride()):
        return False
    return torch.equal(own, built)


def _is_close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    is_exact = torch.equal(got, expected)
    if is_exact or not (expected.is_floating_point() or expected.is_complex()):
        return is_exact
    dtype = torch.promote_types(expected.dtype, torch.float32)
    for ours, theirs in zip(got.flatten().split(PIECE), expected.flatten().split(PIECE), strict=True):
        atol = TOLERANCE * float(theirs.to(dtype).nan_to_num(0, 0, 0).std(correction=0))
        if not torch.allclose(ours.to(dtype), theirs.to(dtype), TOLERANCE, atol, equal_nan=True):
            return False
    return True


def _generators_kept(device: torch.device) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
