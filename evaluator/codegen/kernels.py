"""Prints a fusion as Triton, in the structure that a tiling gives it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch

from .expressions import COL, ROW, TYPES, Load, Node, Reduce, Scalar, integer, literal, op, walk
from .fusion import Fusion, Store
from .graph import Buffer, Graph
from .indexing import Size
from .tilings import Structure, Tiling, is_streamed, power_of_two

CONSTANTS = ("ROWS", "COLS", "SPLITS", "STAGES", "EARLY_READ", "LAST_READ", "WRITE")
COMBINE = {"sum": "{} + {}", "max": "_max({}, {})", "min": "_min({}, {})"}
ACROSS = {"sum": "tl.sum({}, {})", "max": "tl.reduce({}, {}, _max)", "min": "tl.reduce({}, {}, _min)"}
ROW_MASK, COL_MASK = Node("row_mask"), Node("col_mask")
MAX_OFFSET = (1 << 31) - (1 << 24)  # Beyond it, offsets need 64 bits. Masked lanes run a little past the end.
Scope = dict[Node, str]


class Tile(NamedTuple):
    """How a tile is spelt: its shape, the subscripts that place rows and columns, and the columns' axis."""

    shape: str
    down: str
    along: str
    axis: int

    def reduced(self, reduction: Reduce, name: str) -> str:
        return ACROSS[reduction.text].format(name, self.axis) + self.down


MATRIX = Tile("[ROWS, COLS]", "[:, None]", "[None, :]", 1)
VECTOR = Tile("[COLS]", "", "", 0)  # Unlike a matrix of one row, it gets the same layout for every load.


@dataclass(frozen=True)
class Launch:
    """One Triton function. Its grid has an axis for the blocks of rows, and one for the splits."""

    body: list[str]
    pointers: list[Buffer | Reduce]  # A reduction stands for the buffer of its partial results.
    sizes: list[Size]
    is_split: bool
    rows: int | None  # In a block, if that is not the tiling's ROWS.

    @property
    def constants(self) -> list[str]:
        return [name for name in CONSTANTS if re.search(rf"\b{name}\b", "\n".join(self.body))]


def launches(fusion: Fusion, tiling: Tiling, graph: Graph) -> Iterator[Launch]:
    """Each pass over the row computes the reductions that it can. The last one stores the results."""
    stores = fusion.stores(in_few_passes=tiling.structure is Structure.PACKED or not tiling.pieces)
    values = [value for *_, value in stores]
    reductions = [node for node in walk(values) if isinstance(node, Reduce)]
    passes = [
        [each for each in reductions if each.passes == n] for n in sorted({r.passes for r in reductions})
    ]
    wide = [store for store in stores if COL in store[1].axes]
    reads = Counter[Node]()
    for roots in (*([each.args[0] for each in group] for group in passes), [value for *_, value in wide]):
        reads.update(walk(roots, into_reductions=False))

    is_split, writer = tiling.structure is Structure.SPLIT, Writer(fusion, tiling, graph, reads)
    for group in passes:
        writer.reduce(group)
        if is_split:  # Only the end of a launch lets one program see the others' results.
            yield writer.finish(is_split)
            few_rows = min(8, power_of_two(graph.hint(fusion.space.rows)))
            only_combines = group is passes[-1] and not wide
            writer = Writer(fusion, tiling, graph, reads, few_rows if only_combines else None)
    writer.store([store for store in stores if store not in wide], wide)
    yield writer.finish(is_split and bool(wide))


class Writer:
    """Writes the body of one Triton function."""

    def __init__(
        self, fusion: Fusion, tiling: Tiling, graph: Graph, reads: Counter[Node], rows: int | None = None
    ) -> None:
        """`reads` counts the passes that have yet to read each node."""
        self._fusion, self._tiling, self._graph = fusion, tiling, graph
        self._space, self._reads, self._rows = fusion.space, reads, rows
        self._is_split = tiling.structure is Structure.SPLIT
        self._lines: list[str] = []
        self._pointers: list[Buffer | Reduce] = []
        self._sizes: list[Size] = []
        self._indent, self._names = "", 0
        self._outer: Scope = {ROW: "row", ROW_MASK: "row_mask"}  # What does not depend on the column.
        self._pieces: list[Scope] = []
        self._widen = ".to(tl.int64)" * (_largest_offset(fusion, graph) > MAX_OFFSET)
        is_one_row = tiling.derived.get("ROWS") == "1" and not rows
        self._tile = VECTOR if is_one_row or not fusion.space.reduced else MATRIX
        lanes = "" if is_one_row else f" * ROWS + tl.arange(0, ROWS){self._tile.down}"
        self._emit(f"row = tl.program_id(0){self._widen}{lanes}")
        self._emit(f"row_mask = {None if is_one_row else self._mask('row', self._space.rows, 'ROWS')}")
        self._masks = {COL: COL_MASK} if is_one_row else {ROW: ROW_MASK, COL: COL_MASK}

    def finish(self, is_split: bool) -> Launch:
        return Launch(self._lines, self._pointers, self._sizes, is_split, self._rows)

    def reduce(self, group: Sequence[Reduce]) -> None:
        """Tiles are combined lane by lane, so that threads exchange values only once for each reduction."""
        elements = [op("tl.where({}, {}, {})", COL_MASK, each.args[0], _identity(each)) for each in group]
        self._hoist([each.args[0] for each in group])
        if self._tiling.pieces:
            with self._sweep(elements) as scopes:
                totals = [
                    reduce(COMBINE[each.text].format, [self._value(element, scope) for scope in scopes])
                    for each, element in zip(group, elements, strict=True)
                ]
        else:
            shape = self._tile.shape
            starts = (f"tl.full({shape}, {_identity(each).text}, {TYPES[each.dtype]})" for each in group)
            totals = list(map(self._assign, starts))
            with self._sweep(elements) as (scope,):
                for each, total, element in zip(group, totals, elements, strict=True):
                    self._emit(f"{total} = {COMBINE[each.text].format(total, self._value(element, scope))}")
        for each, total in zip(group, totals, strict=True):
            self._outer[each] = name = self._assign(self._tile.reduced(each, total))
            if self._is_split:
                self._emit(f"tl.store({self._partial(each, 'tl.program_id(1)')}, {name}, row_mask)")

    def store(self, narrow: Sequence[Store], wide: Sequence[Store]) -> None:
        """A narrow result has a value for each row, and a wide one for each element."""
        values = [value for *_, value in wide]
        for store in narrow:
            self._store(*store, self._outer, {ROW})
        self._hoist(values)
        if not wide:
            return
        with self._sweep(values) as scopes:
            for scope, value in product(scopes, values):  # The compiler moves no load above a store.
                self._value(value, scope)
            for scope, store in product(scopes, wide):
                self._store(*store, scope, {ROW, COL})

    def _store(self, target: Buffer, offset: Node, value: Node, scope: Scope, axes: set[Node]) -> None:
        name, address = self._value(value, scope), self._address(target, offset, [], axes, scope)
        self._emit(f"tl.store({address[0]}, {name}, {address[1]}, eviction_policy=WRITE)")

    @contextmanager
    def _sweep(self, roots: Sequence[Node]) -> Iterator[list[Scope]]:
        """One pass over the row: a scope for each piece that is on chip, or one for the body of a loop."""
        self._reads.subtract(walk(roots, into_reductions=False))
        cols, lanes = self._space.cols, f"tl.arange(0, COLS){self._tile.along}{self._widen}"
        if self._tiling.pieces:
            for piece in range(len(self._pieces), self._tiling.pieces):
                self._emit(f"col{piece} = {piece} * COLS + {lanes}")
                self._emit(f"col{piece}_mask = (col{piece} < {cols}) | ({piece + 1} * COLS <= {cols})")
                self._pieces.append({COL: f"col{piece}", COL_MASK: f"col{piece}_mask"})
            yield self._pieces
            if self._tiling.structure is Structure.PACKED:
                self._pieces = [self._repacked(scope) for scope in self._pieces]
            return
        end, step = self._value(integer(cols), self._outer), "(SPLITS * COLS)" if self._is_split else "COLS"
        self._emit(f"for start in tl.range(0, {end}, {step}, num_stages=STAGES):")
        self._indent = "    "
        # Every other pass runs backwards, to begin with what is most likely to be in the cache still.
        is_backwards = max(each.passes for each in roots) % 2
        first = f"({end} - 1) // {step} * {step} - start" if is_backwards else "start"
        self._emit(f"col = {first}{' + tl.program_id(1) * COLS' * self._is_split} + {lanes}")
        self._emit(f"col_mask = {self._mask('col', cols, step)}")
        yield [{COL: "col", COL_MASK: "col_mask"}]
        self._indent = ""

    def _repacked(self, scope: Scope) -> Scope:
        """Keep only what was loaded and is needed again, in its 16 bits.

        The factor is 1, which the compiler cannot know. It would otherwise keep the float32 values alive.
        """
        kept = {node: scope[node] for node in (COL, COL_MASK)}
        for node, name in scope.items():
            if isinstance(node, Load) and self._reads[node] > 0:
                opaque = f"{name} * tl.num_programs(2).to({name}.dtype)"
                kept[node] = self._assign(opaque) if node.buffer.dtype.is_floating_point else name
        return kept

    def _hoist(self, roots: Sequence[Node]) -> None:
        """Compute before a loop what is the same in all of its rounds."""
        for node in walk(roots, into_reductions=False):
            if COL not in node.axes:
                self._value(node, self._outer)

    def _value(self, node: Node, scope: Scope) -> str:
        """The name of the node's value, which is computed here unless it is known."""
        if name := self._outer.get(node) or scope.get(node):
            return name
        if isinstance(node, Scalar):
            return f"size{_place(self._sizes, node.size)}"
        if not node.args:
            return node.text
        if isinstance(node, Reduce):  # An earlier launch has left its partial results.
            partials = self._partial(node, f"tl.arange(0, SPLITS){self._tile.along}")
            text = self._tile.reduced(node, f"tl.load({partials}, row_mask)")
        elif isinstance(node, Load):
            text = self._load(node, scope)
        else:
            text = node.text.format(*(self._value(each, scope) for each in node.args))
        scope[node] = self._assign(text)
        return scope[node]

    def _load(self, load: Load, scope: Scope) -> str:
        offset, *conditions = load.args
        # A weight takes the whole tile's shape, and so its layout. Otherwise it goes through shared memory.
        axes = {ROW, COL} if COL in load.axes else set(load.axes)
        pointer, mask = self._address(load.buffer, offset, conditions, axes, scope)
        policy = ""
        if is_streamed(load, self._fusion, self._graph):
            is_read_again = self._reads[load] > 0 and not self._tiling.pieces
            policy = f", eviction_policy={'EARLY_READ' if is_read_again else 'LAST_READ'}"
        return f"tl.load({pointer}, {mask}{policy})"

    def _address(
        self, buffer: Buffer, offset: Node, conditions: Sequence[Node], axes: set[Node], scope: Scope
    ) -> tuple[str, str]:
        """The pointers and their mask, which have to span the same axes."""
        terms = [f"pointer{_place(self._pointers, buffer)}", self._value(offset, scope)]
        terms += [f"0 * {self._value(axis, scope)}" for axis in (ROW, COL) if axis in axes - offset.axes]
        masks = [*(mask for axis, mask in self._masks.items() if axis in axes), *conditions]
        return " + ".join(terms), " & ".join(self._value(each, scope) for each in masks) or "None"

    def _partial(self, reduction: Reduce, split: str) -> str:
        rows = self._value(integer(self._space.rows), self._outer)
        return f"pointer{_place(self._pointers, reduction)} + {split} * {rows} + row"

    def _mask(self, lanes: str, size: Size, block: str) -> str:
        """Where the blocks divide a fixed size, the compiler sees that the mask is true and drops it."""
        bound = self._value(integer(size), self._outer)
        return f"({lanes} < {bound}) | ({bound} % {block} == 0)" if size.is_number else f"{lanes} < {bound}"

    def _assign(self, text: str) -> str:
        self._names += 1
        self._emit(f"v{self._names} = {text}")
        return f"v{self._names}"

    def _emit(self, line: str) -> None:
        self._lines.append(self._indent + line)


def _identity(reduction: Reduce) -> Node:
    if reduction.dtype.is_floating_point:
        return literal({"sum": 0.0, "max": -torch.inf, "min": torch.inf}[reduction.text])
    limits = torch.iinfo(reduction.dtype)
    return literal({"sum": 0, "max": limits.min, "min": limits.max}[reduction.text])


def _largest_offset(fusion: Fusion, graph: Graph) -> int:
    buffers = {node.buffer for node in walk(value for *_, value in fusion.stores()) if isinstance(node, Load)}
    spans = (
        sum((n - 1) * step for n, step in zip(each.shape, each.strides, strict=True)) for each in buffers
    )
    return max(map(graph.hint, [fusion.space.rows * fusion.space.cols, *spans]))


def _place(items: list[Size], item: object) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)
