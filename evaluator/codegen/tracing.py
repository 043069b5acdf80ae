"""Runs PyTorch code on tensors that hold no values, and records it as a graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .decompositions import decompose
from .expressions import TYPES
from .graph import Buffer, Compute, Graph, LibraryCall, Unsupported, View, views
from .indexing import Size
from .lowerings import LOWERINGS, copy

MAX_OPERATORS = 300
SYMBOLIC = (torch.SymInt, torch.SymFloat)
CPU = torch.device("cpu")  # Even a fake CUDA tensor would start CUDA in this process.


def trace(
    function: Callable[[list[torch.Tensor]], Any],
    make_inputs: Callable[[Mapping[str, Any]], list[torch.Tensor]],
    hints: Mapping[str, int],
) -> Graph:
    """`make_inputs` gets a symbol for each dimension in `hints`. The graph calls it `size_NAME`."""
    shapes, sizes, symbols = ShapeEnv(), {}, {}
    for name, hint in hints.items():
        symbol = shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        sizes[name] = shapes.create_symintnode(symbol, hint=hint)
        symbols[symbol] = sympy.Symbol(f"size_{name}", integer=True, positive=True)
    tracer = Tracer(graph := Graph(dict(zip(symbols.values(), hints.values(), strict=True))), symbols)
    # In inference mode, an operator such as `linear` arrives whole, and can stay one library call.
    with torch.inference_mode(), FakeTensorMode(shape_env=shapes if hints else None):
        inputs = make_inputs(sizes)
        graph.inputs = [tracer.bind(each, tracer.buffer_like(each)) for each in inputs]
        with tracer:
            result = function(inputs)
        graph.result = tracer.convert(result)
    graph.guards = [tracer.size(guard.expr) for guard in shapes.guards]
    return graph


class Tracer(TorchDispatchMode):
    """Each operator is a view, has a lowering, decomposes into such operators, or stays a library call."""

    def __init__(self, graph: Graph, symbols: Mapping[Size, Size]) -> None:
        super().__init__()
        self._graph, self._symbols = graph, symbols
        self._buffers: dict[torch.UntypedStorage, Buffer] = {}
        self._decomposing: list[tuple[Any, int]] = []  # Each operator, with the size of its largest tensor.
        self._operators = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: CPU, (args, kwargs or {}))
        if func is torch.ops.aten.lift_fresh.default:
            return self._lift(*args)
        if func._schema.is_mutable and func is not torch.ops.aten.detach_.default:
            return self._overwrite(func, args, kwargs)
        if torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.item.default:
            raise Unsupported("it reads the value of a tensor in Python")
        result = func(*args, **kwargs)
        if any(each.untyped_storage() not in self._buffers for each in _tensors(result)):
            self._record(func, args, kwargs, result)
        return result

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._operators += not self._decomposing
        if self._operators > MAX_OPERATORS:
            raise Unsupported(f"it calls over {MAX_OPERATORS} operators")
        before, operands = dict(self._buffers), self.convert([args, kwargs])
        with suppress(
            Exception
        ):  # A decomposition may fail in any way, and the library call is always right.
            if lowering := LOWERINGS.get(str(func)):
                self._compute(result, lowering, *operands)
            else:
                self._decompose(func, args, kwargs, result)
            return
        if self._decomposing or func.namespace != "aten":
            raise Unsupported(f"it calls {func}")
        self._buffers = before
        fresh = tree_map_only(
            torch.Tensor, lambda each: self.bind(each, self.buffer_like(each)).whole, result
        )
        self._graph.calls.append(LibraryCall(str(func), operands[0], operands[1], fresh))

    def _compute(
        self, result: torch.Tensor, lowering: Callable[..., Compute], args: Any, kwargs: Any
    ) -> None:
        buffer = self.buffer_like(result)
        buffer.operands = views([args, kwargs])
        if any(each.dtype not in TYPES for each in (buffer, *(view.buffer for view in buffer.operands))):
            raise Unsupported("a dtype that kernels do not compute in")
        if self._decomposing and self._graph.hint(buffer.size) > self._decomposing[0][1]:
            raise Unsupported("a decomposition that does far more work, as that of `cumsum` does")
        buffer.compute = lowering(buffer, *args, **kwargs)
        self.bind(result, buffer)

    def _decompose(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """The results keep the strides that the operator itself gives them."""
        if any(func is outer for outer, _ in self._decomposing):
            raise Unsupported("a decomposition that calls its own operator")
        sizes = (self._graph.hint(self.size(each.numel())) for each in _tensors([args, kwargs, result]))
        self._decomposing.append((func, max(sizes)))
        try:
            with self:
                parts = decompose(func, args, kwargs)
        finally:
            self._decomposing.pop()
        for ours, theirs in zip(_tensors(result), _tensors(parts), strict=True):
            view, wanted = self.convert(theirs), self.buffer_like(ours)
            is_same = view.buffer.compute and view.buffer.dtype == wanted.dtype and view == view.buffer.whole
            if is_same and (view.shape, view.strides) == (wanted.shape, wanted.strides):
                self.bind(ours, view.buffer)
            else:
                self._compute(ours, copy, [view], {})

    def _overwrite(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An operator that works in place gives new contents to the whole of an intermediate result."""
        name, _, overload = func.__name__.partition("_.")
        pure = getattr(getattr(torch.ops.aten, name, None), overload, None) if overload else None
        target = self.convert(args[0])
        if torch.Tag.inplace_view in func.tags:
            raise Unsupported(f"{func} changes the shape of a tensor in place")
        if not pure or target.buffer in self._graph.inputs or target != target.buffer.whole:
            raise Unsupported(f"{func} writes into an input, or into part of a tensor")
        with self:
            value = pure(*args, **kwargs)
        self._compute(args[0], copy, [self.convert(value)], {})
        return args[0]

    def _lift(self, constant: torch.Tensor) -> torch.Tensor:
        """The result of `torch.tensor`."""
        if constant.numel() != 1:
            raise Unsupported("it makes a tensor from a list")
        with _disable_current_modes():
            value = constant.item()
        with self:
            return torch.full(constant.shape, value, dtype=constant.dtype)

    def buffer_like(self, tensor: torch.Tensor) -> Buffer:
        return Buffer(self._sizes(tensor.shape), self._sizes(tensor.stride()), tensor.dtype)

    def bind(self, tensor: torch.Tensor, buffer: Buffer) -> Buffer:
        self._buffers[tensor.untyped_storage()] = buffer
        return buffer

    def convert(self, tree: Any) -> Any:
        """With a `View` for each tensor, and an expression for each size that varies."""
        return tree_map(self._convert, tree)

    def _convert(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.SymBool):
            return bool(leaf)  # This adds a guard.
        if not isinstance(leaf, torch.Tensor):
            return self.size(leaf) if isinstance(leaf, SYMBOLIC) else leaf
        buffer = self._buffers.get(leaf.untyped_storage())
        if not buffer or buffer.dtype != leaf.dtype:
            raise Unsupported("it uses a global tensor, or views a tensor as another dtype")
        return View(
            buffer, self._sizes(leaf.shape), self._sizes(leaf.stride()), self.size(leaf.storage_offset())
        )

    def size(self, size: Any) -> Size:
        expression = sympy.sympify(size.node.expr if isinstance(size, SYMBOLIC) else size)
        if not expression.free_symbols <= self._symbols.keys():
            raise Unsupported("a size or a number depends on the values in a tensor")
        return sympy.expand(expression.xreplace(self._symbols))

    def _sizes(self, sizes: Sequence[Any]) -> tuple[Size, ...]:
        return tuple(map(self.size, sizes))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
