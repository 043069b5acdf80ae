"""Shrinks a KernelBench problem to fit the CPU, by one rule for all problems.

Each size outside the model's classes is halved until it is at most a cap, and `batch_size` until it is at
most 8. The largest cap wins at which the model still runs and is cheap enough. A model whose layers have
fixed sizes gets further tries, with a larger allowance.
"""

import ast
import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

BATCH = 8
FLOPS_PER_ELEMENT, ELEMENTS_PER_OPERATION = 100, 3000  # What costs as much as writing one element.
# Each is a cap and an allowance, in elements written.
TRIES = [*((cap, 1e6) for cap in (256, 128, 64, 32, 16, 8)), (16, 4e6), (8, 4e6), (32, 4e7), (64, 4e7)]


class TooCostly(Exception):
    pass


@dataclass
class Halve(ast.NodeTransformer):
    cap: int

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return self.generic_visit(node) if node.name in ("get_inputs", "get_init_inputs") else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        is_batch = ast.unparse(node.targets[0]) == "batch_size"
        return (Halve(BATCH) if is_batch else self).generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if any(isinstance(part, ast.Name | ast.List | ast.Tuple) for part in ast.walk(node)):
            return self.generic_visit(node)
        return self.visit_Constant(ast.Constant(eval(ast.unparse(node))))  # Such as 1024 * 2.

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        size = node.value
        while type(size) is int and size > self.cap:
            size //= 2
        return ast.Constant(size)


class Meter(TorchDispatchMode):
    """Adds up the cost of the operations, and stops them once it passes the allowance."""

    def __init__(self, allowance: float) -> None:
        super().__init__()
        self.left = allowance

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view:
            written = sum(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            self.left -= ELEMENTS_PER_OPERATION + written
        if flops := flop_registry.get(func.overloadpacket):
            self.left -= flops(*args, **kwargs or {}, out_val=result) / FLOPS_PER_ELEMENT
        if self.left < 0:
            raise TooCostly
        return result


def shrink(source: str) -> tuple[str | None, str]:
    """The smaller problem and its cap, or None and the cause."""
    cause = ""
    for cap, allowance in TRIES:
        smaller = ast.unparse(Halve(cap).visit(ast.parse(source))) + "\n"
        try:
            for device in ("meta", "cpu"):  # The first allocates nothing, but cannot run every operation.
                with contextlib.suppress(*[NotImplementedError] * (device == "meta")):
                    _run(smaller, device, allowance)
        except TooCostly:
            cause = "its layers are too many or too large"
        except Exception as error:  # noqa: BLE001 - the problem's code may raise anything
            cause = f"{type(error).__name__}: {error}"[:100]
        else:
            return smaller, f"sizes up to {cap}"
    return None, cause


@functools.cache
def compiled(source: str) -> Any:
    return compile(source, "<problem>", "exec")


def execute(source: str) -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": __name__}
    torch.manual_seed(42)
    exec(compiled(source), names)
    return names


def build(source: str, name: str) -> Any:
    """`Model` or `ModelNew`, as KernelBench builds it."""
    names = execute(source)
    torch.manual_seed(42)
    arguments = names["get_init_inputs"]()
    torch.manual_seed(42)
    return names[name](*arguments)


def _run(source: str, device: str, allowance: float) -> None:
    with torch.device(device), torch.no_grad(), Meter(allowance):
        build(source, "Model")(*execute(source)["get_inputs"]())
