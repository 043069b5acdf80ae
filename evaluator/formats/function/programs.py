"""The programs that only call the original: the seeds, and the baseline."""

from collections.abc import Sequence

from ...protocol import Json
from ..base import COMPILE_MODE_KNOB

STARS = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
COMPILE = """
import torch._dynamo
import torch._functorch.config

{knob}

# Only the first shapes that it meets are compiled, and those are the timed ones.
torch._dynamo.config.recompile_limit = {shapes}
torch._functorch.config.donated_buffer = False  # A backward pass may run twice.
_compiled = torch.compile(_original, dynamic=False, mode=MODE)
"""


def entry_point(spec: Json) -> str:
    return "forward" if "module" in spec else str(spec["name"])


def header(spec: Json, name: str | None = None) -> str:
    parts, kinds = ["self"] * ("module" in spec), [kind for _, kind, _ in spec["parameters"]]
    for parameter, kind, default in spec["parameters"]:
        if kind == "KEYWORD_ONLY" and "VAR_POSITIONAL" not in kinds and "*" not in parts:
            parts.append("*")
        parts.append(STARS.get(kind, "") + parameter + (f"={default}" if default else ""))
    return f"def {name or entry_point(spec)}({', '.join(parts)}):"


def eager(spec: Json) -> str:
    return f"{preamble(spec)}\n\n{header(spec)}\n    return _original({passed(spec)})\n"


def compiled(spec: Json, where: Sequence[Json] | None = None) -> str:
    """`torch.compile` of the original, at the timed sizes in `where` or else at all of them."""
    setup = preamble(spec) + COMPILE.format(knob=COMPILE_MODE_KNOB, shapes=len(where or spec["timed"]))
    chosen = "_compiled"
    if where and len(where) < len(spec["timed"]):
        axes = [
            (each["name"], axis, size)
            for each in spec["tensors"]
            for axis, size in enumerate(each["shape"])
            if not isinstance(size, int)
        ]
        actual = "".join(f"{name}.shape[{axis}], " for name, axis, _ in axes)
        wanted = {
            tuple(sizes[name] * factor + offset for _, _, (name, factor, offset) in axes) for sizes in where
        }
        chosen = f"(_compiled if ({actual}) in {sorted(wanted)} else _original)"
    return f"{setup}\n\n{header(spec)}\n    return {chosen}({passed(spec)})\n"


def preamble(spec: Json) -> str:
    if "module" in spec:
        return (
            f"import torch\n\n\n{header(spec, '_original')}\n    return type(self).forward({passed(spec)})\n"
        )
    return f"import torch\nfrom {spec['original']} import {spec['name']} as _original\n"


def passed(spec: Json) -> str:
    parts = [
        f"{name}={name}" if kind == "KEYWORD_ONLY" else STARS.get(kind, "") + name
        for name, kind, _ in spec["parameters"]
    ]
    return ", ".join(["self"] * ("module" in spec) + parts)
