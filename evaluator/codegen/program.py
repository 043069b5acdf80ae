"""Writes a graph as source that needs only torch and Triton: knobs, kernels, and a `_run` that calls them."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from .expressions import TYPES, Reduce, literal
from .fusion import Fusion, schedule
from .graph import Buffer, Graph, LibraryCall, Unsupported, View, views
from .kernels import Launch, launches
from .tilings import Tiling, tilings

MAX_KERNELS = 12  # Distinct ones. A search has no time for the knobs of more.
POLICIES = {
    "EARLY_READ": '"evict_last"  # knob: "", "evict_last"',
    "LAST_READ": '"evict_first"  # knob: "", "evict_first"',
    "WRITE": '""  # knob: "", "evict_first"',
}
IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"
OPTIONAL_IMPORTS = {"libdevice.": "from triton.language.extra import libdevice\n", "math.": "import math\n"}
EXTREMUM = """\
@triton.jit
def _{0}(a, b):
    return tl.{0}imum(a, b, propagate_nan=tl.PropagateNan.ALL)"""
HELPERS = {
    "_max": EXTREMUM.format("max"),
    "_min": EXTREMUM.format("min"),
    "_launch": '''\
_BUILT = {}


def _launch(kernel, grid, warps, tensors, sizes, constants):
    """Only the first launch goes through the JIT, which specializes a kernel on these facts of its sizes."""
    key = kernel.fn, tensors[0].device, *[(size == 1, size % 16 == 0, size < 2**31) for size in sizes]
    if (built := _BUILT.get(key)) is None:
        _BUILT[key] = kernel[grid](*tensors, *sizes, *constants, num_warps=warps, enable_fp_fusion=True)
    else:
        built[grid](*tensors, *sizes, *constants)''',
    "_laid_out": '''\
def _laid_out(tensor, strides):
    """A library chooses the layout of its result, and the kernels are written for one."""
    axes = zip(tensor.shape, tensor.stride(), strides)
    if tensor.data_ptr() % 16 == 0 and all(size == 1 or ours == theirs for size, ours, theirs in axes):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)''',
}


def variants(graph: Graph) -> dict[str, str]:
    """A program for each choice of structure, by a name for that choice.

    `_run` takes the graph's inputs, and then the size of each dimension that varies.
    """
    steps = schedule(graph)
    choices = {step: tilings(step, graph) for step in steps if isinstance(step, Fusion)}
    if not choices:
        raise Unsupported("it only calls library kernels")
    found = {}
    for rank in range(max(map(len, choices.values()))):
        chosen = {fusion: each[rank if rank < len(each) else 0] for fusion, each in choices.items()}
        name = ", ".join(dict.fromkeys(tiling.structure for tiling in chosen.values()))
        found[f"{name} ({rank + 1})" if name in found else name] = Program(graph).write(steps, chosen)
    return found


class Program:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names: dict[object, str] = {each: f"input{n}" for n, each in enumerate(graph.inputs)}
        self._buffers = itertools.count()
        self._numbers: dict[str, int] = {}  # Fusions with the same code share their kernels and knobs.
        self._constants: list[str] = []
        self._kernels: dict[str, str] = {}
        self._body = ["device = input0.device"]

    def write(self, steps: Sequence[Fusion | LibraryCall], chosen: Mapping[Fusion, Tiling]) -> str:
        parameters = ", ".join([*self._names.values(), *map(str, self._graph.hints)])
        for step in steps:
            if isinstance(step, Fusion):
                self._fusion(step, chosen[step])
            else:
                self._library_call(step)
        run = _function(f"_run({parameters})", [*self._body, f"return {self._source(self._graph.result)}"])
        code = "\n\n\n".join([*self._kernels.values(), run])
        imports = IMPORTS + "".join(line for use, line in OPTIONAL_IMPORTS.items() if use in code)
        policies = [f"{name} = {knob}" for name, knob in POLICIES.items() if name in code]
        helpers = [text for name, text in HELPERS.items() if re.search(rf"\b{name}\b", code)]
        return "\n\n\n".join(["\n".join([imports, *policies, *self._constants]), *helpers, code]) + "\n"

    def _fusion(self, fusion: Fusion, tiling: Tiling) -> None:
        parts = list(launches(fusion, tiling, self._graph))
        dtypes = [each.dtype for part in parts for each in part.pointers]
        key = repr([tiling, dtypes, *(part.body for part in parts)])
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers) + 1
            self._declare(tiling, self._numbers[key])
        number, rows = self._numbers[key], self._source(fusion.space.rows)
        for each in dict.fromkeys(each for part in parts for each in part.pointers):
            if isinstance(each, Reduce) or each in fusion.targets:
                self._allocate(each, f"SPLITS_{number} * ({rows})")
        for step, part in enumerate(parts, 1):
            name = f"kernel_{number}" + f"_step_{step}" * (len(parts) > 1)
            self._kernels[name] = _kernel(name, part)
            own = {each: f"{each}_{number}" for each in (*tiling.knobs, *tiling.derived)}
            own |= {"ROWS": str(part.rows), "WARPS": "4"} if part.rows else {}
            grid = f"(-(-({rows}) // {own['ROWS']}), {own['SPLITS'] if part.is_split else 1}, 1)"
            tensors = ", ".join(self._names[each] for each in part.pointers)
            constants = ", ".join(own.get(each, each) for each in part.constants)
            arguments = f"[{tensors}], {self._source(part.sizes)}, [{constants}]"
            self._body.append(f"_launch({name}, {grid}, {own['WARPS']}, {arguments})")

    def _declare(self, tiling: Tiling, number: int) -> None:
        if number > MAX_KERNELS:
            raise Unsupported(f"it needs over {MAX_KERNELS} different kernels")
        lines = [
            f"{name} = {value}" + f"  # knob: {', '.join(map(str, choices))}" * (len(choices) > 1)
            for name, (value, choices) in tiling.knobs.items()
        ]
        lines += [f"{name} = {value}" for name, value in tiling.derived.items()]
        numbered = re.sub(r"\b[A-Z_]+\b", rf"\g<0>_{number}", "\n".join(lines))
        self._constants.append(f"\n# Kernel {number}: {tiling.structure}.\n{numbered}")

    def _allocate(self, buffer: Buffer | Reduce, partials: str) -> None:
        if isinstance(buffer, Reduce):
            call = f"empty({partials}, dtype={TYPES[buffer.dtype].replace('tl.', 'torch.')}"
        else:
            shape, strides = self._source(buffer.shape), self._source(buffer.strides)
            call = f"empty_strided({shape}, {strides}, dtype={buffer.dtype}"
        self._body.append(f"{self._name(buffer)} = torch.{call}, device=device)")

    def _library_call(self, call: LibraryCall) -> None:
        keywords = (f"{key}={self._source(value)}" for key, value in call.kwargs.items())
        arguments = ", ".join([*map(self._source, call.args), *keywords])
        names = {self._name(view.buffer): view.strides for view in views(call.result)}
        self._body.append(f"{self._source(call.result)} = torch.ops.{call.op}({arguments})")
        self._body += [f"{name} = _laid_out({name}, {self._source(each)})" for name, each in names.items()]

    def _name(self, buffer: object) -> str:
        self._names[buffer] = f"buffer{next(self._buffers)}"
        return self._names[buffer]

    def _source(self, value: Any) -> str:
        match value:
            case View(buffer, shape, strides, offset) if value != buffer.whole:
                name, geometry = self._names[buffer], f"{self._source(shape)}, {self._source(strides)}"
                return f"{name}.as_strided({geometry}, {name}.storage_offset() + {self._source(offset)})"
            case View(buffer):
                return self._names[buffer]
            case list():
                return f"[{', '.join(map(self._source, value))}]"
            case tuple():
                return f"({', '.join(map(self._source, value))}{',' * (len(value) == 1)})"
            case dict():
                return "{" + ", ".join(f"{key!r}: {self._source(each)}" for key, each in value.items()) + "}"
            case torch.device():
                return "device"
            case float():
                return literal(value).text
        return python(value) if isinstance(value, sympy.Basic) else repr(value)


def python(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


def _kernel(name: str, launch: Launch) -> str:
    parameters = [f"pointer{n}" for n in range(len(launch.pointers))]
    parameters += [f"size{n}" for n in range(len(launch.sizes))]
    parameters += [f"{each}: tl.constexpr" for each in launch.constants]
    return "@triton.jit\n" + _function(f"{name}({', '.join(parameters)})", launch.body)


def _function(signature: str, body: Sequence[str]) -> str:
    return "\n    ".join([f"def {signature}:", *body])
