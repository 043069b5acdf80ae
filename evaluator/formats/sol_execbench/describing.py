"""A problem in words: for the model that writes kernels, and for the docstring of an exported op."""

from collections.abc import Iterator, Sequence

from . import values
from .check import FAR
from .definition import Operand
from .spec import Spec
from .workloads import SOL, Workload

MOST_LISTED = 6
ORIGINS = {
    "custom": "made by the reference's `{generator}`",
    "safetensors": "stored with the workload",
}


def for_a_model(spec: Spec, written: Sequence[str]) -> str:
    definition = spec.definition
    inputs, outputs = ", ".join(definition.inputs), ", ".join(definition.outputs)
    lines = [
        f"Write a faster `run` for this {spec.project} problem. {_sentence(definition.description)}\n",
        f"- The program defines `def run({inputs})`, which returns new tensors, as the reference does. Or it "
        f"defines `def run({inputs}, {outputs})`, which fills buffers that start with arbitrary contents.",
        "- Axes:",
        *(f"  - {line}" for line in _axes(spec)),
        "- Inputs:",
        *(f"  - {line}" for line in inputs_in_words(spec)),
        "- Outputs:",
        *(
            f"  - {name}: {_form(each)}. {_sentence(each.description)}"
            for name, each in definition.outputs.items()
        ),
        *(f"- It holds that `{each}`." for each in definition.constraints or ()),
        f"- {tolerance_in_words(spec)}",
    ]
    if written:
        lines.append(f"- The reference writes into {', '.join(written)}, and the program must do the same.")
    return "\n".join(line.rstrip() for line in lines)


def tolerance_in_words(spec: Spec) -> str:
    """The tightest of the workloads' bounds."""
    atol = min(each.tolerance.max_atol for each in spec.workloads)
    rtol = min(each.tolerance.max_rtol for each in spec.workloads)
    share = max(map(spec.matched_share, spec.workloads))
    bound = (
        f"{atol:g} + {rtol:g} * |expected|" if spec.project == SOL else f"{atol:g}, or {rtol:g} * |expected|"
    )
    words = f"At the strictest workload, {100 * share:g}% of an output's elements must be within {bound}."
    if caps := [cap for each in spec.workloads if (cap := each.tolerance.max_error_cap) is not None]:
        words += f" No error may pass {min(caps):g}."
    if not all(map(spec.allows_outliers, spec.workloads)):
        words += f" No error may pass {FAR:g} * (|expected| + the output's standard deviation)."
    return words


def inputs_in_words(spec: Spec) -> Iterator[str]:
    for name, operand in spec.definition.inputs.items():
        origins = list(dict.fromkeys(_origin(spec, name, each) for each in spec.workloads))
        listed = " or ".join(origins[:MOST_LISTED]) + " or others" * (len(origins) > MOST_LISTED)
        yield f"{name}: {_form(operand)}, {listed}. {_sentence(operand.description)}".rstrip()


def _origin(spec: Spec, name: str, workload: Workload) -> str:
    source, operand = workload.inputs[name], spec.definition.inputs[name]
    if source.type == "scalar":
        return repr(source.value)
    if source.type == "random":
        return values.WORDS[values.kind(name, operand, operand.shape_at(workload.axes), spec.project)]
    return ORIGINS[str(source.type)].format(generator=spec.definition.custom_inputs_entrypoint)


def _axes(spec: Spec) -> Iterator[str]:
    for name, axis in spec.definition.axes.items():
        sizes = [each.axes[name] for each in spec.workloads if name in each.axes]
        if axis.type == "expr":
            yield f"{name} = {axis.expression}. {_sentence(axis.description)}"
        elif sizes:
            span = f"= {sizes[0]}" if len(set(sizes)) == 1 else f"is from {min(sizes)} to {max(sizes)}"
            yield f"{name} {span}. {_sentence(axis.description)}"


def _form(operand: Operand) -> str:
    return "a Python scalar" if operand.shape is None else f"{operand.dtype}[{', '.join(operand.shape)}]"


def _sentence(text: str | None) -> str:
    return " ".join((text or "").split())
