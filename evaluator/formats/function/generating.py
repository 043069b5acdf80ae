"""Seeds in Triton, generated from a trace of the original."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...codegen.graph import Unsupported
from ...protocol import Json, Problem
from ...sandbox import builds
from ..base import GENERATED
from . import programs
from .portable import shape_at, strides_for
from .runner import Runner

log = logging.getLogger("evolve")


def generated(problem: Problem) -> dict[str, str]:
    """By the name that each is shown under. A task that cannot be traced has none, and one line says why."""
    paths = list(sys.path)
    try:
        sys.path.append(str(builds.unpacked(problem.files)))
        with contextlib.redirect_stdout(sys.stderr), _without_torch_logs():
            return _programs(problem.spec)
    except Exception as error:  # noqa: BLE001 - the user's code and torch's tracing may raise anything
        cause = str(error) if isinstance(error, Unsupported) else f"tracing it raised {error!r}"
        cause = cause.partition("\n")[0][:200]
        log.warning(f"No kernels were generated for {problem.name}: {cause}.")
        return {}
    finally:
        sys.path[:] = paths


def _programs(spec: Json) -> dict[str, str]:
    from ...codegen import program, tracing  # They use torch's internals, so even their import may fail.

    original = Runner(spec)
    largest = {name: max(sizes[name] for sizes in spec["timed"]) for name in spec["dims"]}
    varying = {name: size for name, size in largest.items() if size > 1}

    def make_inputs(sizes: Mapping[str, Any]) -> list[torch.Tensor]:
        return [_empty(each, {**largest, **sizes}) for each in spec["tensors"]]

    graph = tracing.trace(lambda tensors: original.forward(tensors, with_grad=False), make_inputs, varying)
    guards = " and ".join(dict.fromkeys(f"({program.python(guard)})" for guard in graph.guards))
    entry = _entry(spec, list(varying), guards)
    return {GENERATED + name: code + entry for name, code in program.variants(graph).items()}


def _empty(tensor: Json, sizes: Mapping[str, Any]) -> torch.Tensor:
    shape = shape_at(tensor["shape"], sizes)
    return torch.empty_strided(
        shape, strides_for(shape, tensor["layout"]), dtype=getattr(torch, tensor["dtype"])
    )


def _entry(spec: Json, varying: list[str], guards: str) -> str:
    """The function that a candidate defines. It leaves to the original the sizes that the trace ruled out."""
    lines = [programs.header(spec), *(f"size_{name} = {_size(spec, name)}" for name in varying)]
    if guards:
        lines += [f"if not ({guards}):", f"    return _original({programs.passed(spec)})"]
    arguments = [*map(_reach, spec["tensors"]), *(f"size_{name}" for name in varying)]
    lines.append(f"return _run({', '.join(arguments)})")
    return "\n\n" + f"import math\n{programs.preamble(spec)}\n\n" * bool(guards) + "\n    ".join(lines) + "\n"


def _reach(tensor: Json) -> str:
    """The expression for an argument or a weight. A layer of a `Sequential` has a number for its name."""
    if "path" not in tensor:
        return str(tensor["name"])
    found = "self"
    for part in tensor["path"].split("."):
        found = f"{found}.{part}" if part.isidentifier() else f"getattr({found}, {part!r})"
    return found


def _size(spec: Json, dimension: str) -> str:
    axes = ((each, axis, size) for each in spec["tensors"] for axis, size in enumerate(each["shape"]))
    tensor, axis, (_, factor, offset) = next(
        found for found in axes if not isinstance(found[2], int) and found[2][0] == dimension
    )
    size = f"{tensor['name']}.shape[{axis}]"
    return size if (factor, offset) == (1, 0) else f"({size} - {offset}) // {factor}"


@contextlib.contextmanager
def _without_torch_logs() -> Iterator[None]:
    """Fake tensors log a traceback for each operator that fails."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
