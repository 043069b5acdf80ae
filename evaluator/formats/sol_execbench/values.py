"""Which values a random input gets. SOL-ExecBench goes by its name, and its tolerances assume that."""

import re
from collections.abc import Sequence

from .definition import Operand
from .workloads import SOL

# By kind, in words for a prompt. `inputs.py` draws them.
WORDS = {
    "normal": "standard normal",
    "norm weight": "ones when it is timed, and other values in one check",
    "norm bias": "zeros when it is timed, and other values in one check",
    "causal mask": "0, and above the diagonal the dtype's lowest number",
    "binary mask": "0 or 1 at random",
    "cos": "cosines of random angles",
    "sin": "sines of random angles",
    "positive": "0.1 plus the magnitude of a standard normal",
    "A": "uniform from -1 to -0.001",
    "A_log": "uniform from -5 to -1",
    "A_cumsum": "running sums of values from -0.1 to 0",
    "g": "uniform from -5 to 0",
    "probabilities": "the softmax of a standard normal, along the last axis",
    "weight": "normal, divided by the square root of the last axis's size",
    "float8": "standard normal, clamped to ±2",
    "float4": "standard normal, with two to a byte, so that its last axis is half as long",
    "bool": "random",
    "int8": "uniform from -128 to 127",
    "integer": "uniform from -1024 to 1023",
}
BINARY_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
SAYS_BINARY = re.compile(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked")


def kind(name: str, operand: Operand, shape: Sequence[int], project: str) -> str:
    if not operand.dtype.startswith(("float", "bfloat")):
        return operand.dtype if operand.dtype in WORDS else "integer"
    if (family := operand.dtype.partition("_")[0]) in ("float8", "float4"):
        return family
    by_name = project == SOL and operand.shape is not None
    return _by_name(name, (operand.description or "").lower(), shape) if by_name else "normal"


def _by_name(name: str, about: str, shape: Sequence[int]) -> str:
    if found := re.fullmatch(r".*norm\d*_(weight|bias)", name):
        return f"norm {found[1]}"
    is_causal = name in ("attention_mask", "causal_mask") or ("attention mask" in about and "causal" in about)
    if is_causal and len(shape) > 1 and shape[-1] == shape[-2]:
        return "causal mask"
    if name in BINARY_MASKS or (name.endswith("_mask") and SAYS_BINARY.search(about)):
        return "binary mask"
    if found := re.fullmatch(r"(cos|sin)(?:_cached)?|rope_(cos|sin)", name):
        return found[1] or found[2]
    if re.fullmatch(r"(?:.*_)?(?:rstd|std|var)\d*|variance\d*|.*_variance", name):
        return "positive"
    if name in ("A", "A_log", "A_cumsum", "g"):
        return name
    if name in ("attn_weights", "attention_weights", "routing_weights") or (
        "softmax" in about and "output" in about
    ):
        return "probabilities"
    is_weight = re.fullmatch(r"(?:weight|.*_(?:weights?|projs?|weight_matrix))\d*", name)
    return "weight" if is_weight and len(shape) > 1 else "normal"
