"""A function's task in words: for the model that writes kernels, and for the docstring of an exported op."""

import textwrap
from collections.abc import Iterator

from ...protocol import Json
from ...task import label
from . import programs, values
from .portable import shape_at, strides_for

RULES = """\
- Its result must match the original's in structure, shapes and dtypes. Each element must be within four \
roundings of its dtype, or four times the original's own error against float64, so compute in float32 or \
better. It is also checked on inputs that are 8 times as large, far smaller, and zero.
- It becomes a PyTorch op in the user's program, and is checked as one. It must return new tensors where the \
original does, and keep no buffer that two calls would share, since calls can overlap in threads{gpu}. \
It must not change torch's global settings."""
ON_A_GPU = " and on streams. It must launch on the current stream, and be capturable in a CUDA graph"
MODULE = """\
- `self` is the user's module. Its parameters and buffers change between calls, so read them on every \
call, and cache nothing that is derived from them. Set no attribute on it. It is in {mode} mode:
{outline}"""
BACKWARD = """\
- It must be differentiable, as a rule through a `torch.autograd.Function`. **The time is that of the \
forward and the backward pass together**, and the gradients of {names} are checked as outputs are. The \
incoming gradients are random and contiguous. Neither pass may overwrite a saved tensor or an \
incoming gradient: it is also checked with the backward pass run twice, with only some gradients needed, \
and with none."""


def for_a_model(spec: Json, device: str) -> str:
    kind = "the module's `forward`" if "module" in spec else f"`{spec['name']}`"
    lines = [
        f"Write a faster version of {kind}, from a user's own PyTorch code.\n",
        f"- The program defines `{programs.header(spec)[:-1]}`. It may import the user's modules.",
        "- It is only ever called with these arguments, and tensors are aligned to 16 bytes:",
        *(f"  - {line}" for line in arguments(spec)),
        RULES.format(gpu=ON_A_GPU * (device == "cuda")),
    ]
    if written := [spec["tensors"][index]["name"] for index in spec.get("written", ())]:
        lines.append(f"- The original writes into {', '.join(written)}, and the program must do the same.")
    if module := spec.get("module"):
        lines.append(
            MODULE.format(
                mode="training" if module["training"] else "eval",
                outline=textwrap.indent(module["outline"], "    "),
            )
        )
    if spec["backward"]:
        lines.append(
            BACKWARD.format(names=", ".join(each["name"] for each in spec["tensors"] if each["needs_grad"]))
        )
    return "\n".join(lines)


def arguments(spec: Json, for_the_owner: bool = False) -> Iterator[str]:
    for tensor in spec["tensors"]:
        shape = ", ".join(map(values.size_in_words, tensor["shape"]))
        form = f"{tensor['dtype']}[{shape}], {_layout(tensor, spec['timed'][-1])}"
        yield f"{tensor['name']}: {form}" + (
            "" if "path" in tensor else f", {values.in_words(tensor, for_the_owner)}"
        )
    yield from spec["scalars"]
    listed = [name for name, dim in spec["dims"].items() if "sizes" in dim]
    if spec.get("from_examples") and len(listed) > 1:  # Only the examples' own mixes.
        yield "the sizes are " + "; or ".join(map(label, spec["timed"]))
        return
    for name, dim in spec["dims"].items():
        if "range" in dim:
            yield f"{name} is any size from {dim['range'][0]} to {dim['range'][1]}"
        else:
            yield f"{name} is {' or '.join(map(str, dim['sizes']))}"


def _layout(tensor: Json, sizes: dict[str, int]) -> str:
    if tensor["layout"] == [[axis, 0] for axis in reversed(range(len(tensor["shape"])))]:
        return "contiguous"
    shape = shape_at(tensor["shape"], sizes)
    return f"with strides {strides_for(shape, tensor['layout'])} at shape {shape}"
