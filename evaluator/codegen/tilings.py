"""The structures that suit a kernel, the most promising first, each with its knobs and a first guess."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from .expressions import COL, ROW, Load, walk
from .fusion import Fusion
from .graph import Graph
from .indexing import Digit, Index, Variable

Knob = tuple[int, tuple[int, ...]]  # The first guess, and the choices.

TILE = "32 * WARPS * PER_THREAD"
REGISTERS = 1 << 16  # Of an SM.
LONG_ROW = 8192  # From this length on, one row is enough work for a program.
MAX_PIECES = 12
ENOUGH_PROGRAMS = 512  # A few for each SM of a large GPU.
STRIDED_ROWS = 32  # The fewest rows in a tile, where memory is contiguous from one row to the next.


class Structure(StrEnum):
    POINTWISE = "pointwise"
    ON_CHIP = "rows on chip"
    PIECES = "rows on chip in pieces"
    PACKED = "rows on chip in 16 bits"
    LOOP = "a loop over each row"
    SPLIT = "split rows"


@dataclass(frozen=True)
class Tiling:
    """A program of the kernel works on a tile of ROWS by COLS elements at a time."""

    structure: Structure
    knobs: dict[str, Knob]
    derived: dict[str, str]  # The other constants, in terms of the knobs.
    pieces: int = 0  # The tiles that hold a row on chip.


@dataclass(frozen=True)
class Matrix:
    """What a reduction reads, at the largest timed size."""

    rows: int
    cols: int
    is_strided: bool  # Memory is contiguous from one row to the next, and not along a row.
    bytes_read: int  # For each element, from the inputs that are about as large as the matrix.
    is_rewritten: bool  # The kernel writes a value for each element, and not only for each row.

    @property
    def block(self) -> int:
        """The fewest rows that a program can read efficiently."""
        return min(STRIDED_ROWS, power_of_two(self.rows)) if self.is_strided else 1


def tilings(fusion: Fusion, graph: Graph) -> list[Tiling]:
    if not fusion.space.reduced:
        knobs = {"WARPS": _knob(4, 2, 16), "PER_THREAD": _knob(8, 4, 32)}
        return [Tiling(Structure.POINTWISE, knobs, {"ROWS": TILE})]
    matrix = _matrix(fusion, graph)
    programs, length = -(-matrix.rows // matrix.block), matrix.cols * matrix.block
    found = list(_on_chip(matrix)) if fusion.space.cols.is_number else []
    if length > LONG_ROW or not found:
        found.append(_loop(matrix))
    if length <= LONG_ROW or programs >= ENOUGH_PROGRAMS:
        return found
    if programs >= ENOUGH_PROGRAMS // 4:
        return [*found, _split(matrix)]
    return [_split(matrix), *found] if length <= REGISTERS else [_split(matrix)]


def _on_chip(matrix: Matrix) -> Iterator[Tiling]:
    """Triton's tiles are powers of two. Several narrow ones waste fewer lanes than one that is padded."""
    cols, padded = matrix.cols, power_of_two(matrix.cols)
    exact = cols & -cols
    width = exact if exact >= 16 and cols // exact <= MAX_PIECES else padded // 8
    if matrix.is_strided or width < 16 or cols > padded - width:
        width = padded
    pieces, length = -(-cols // width), cols * matrix.block
    if pieces > 1 and length < REGISTERS * 7 // 8:
        yield _in_registers(Structure.PIECES, matrix, width, pieces)
    if padded * matrix.block < REGISTERS:
        yield _in_registers(Structure.ON_CHIP, matrix, padded, 1)
    if matrix.bytes_read == 2 and matrix.is_rewritten and 2 * LONG_ROW < length <= REGISTERS:
        yield _in_registers(Structure.PACKED, matrix, width, pieces)


def _in_registers(structure: Structure, matrix: Matrix, width: int, pieces: int) -> Tiling:
    length = power_of_two(width * pieces * matrix.block)
    if length >= LONG_ROW:
        per_thread = max(64 if structure is Structure.PACKED else 16, 8 * power_of_two(pieces))
        guess = length // (32 * per_thread)  # A thread should load 8 elements at once from each piece.
        knobs = {"WARPS": _knob(guess, max(4, length // 4096), 32)}
        return Tiling(structure, knobs, {"ROWS": str(matrix.block), "COLS": str(width)}, pieces)
    most = min(32, 128 // power_of_two(pieces))
    guess = min(max(32 // power_of_two(pieces), 4), 16)
    knobs = {"WARPS": _knob(max(4, length // 512), 1, 16), "PER_THREAD": _knob(guess, most // 4, most)}
    return Tiling(
        structure, knobs, {"ROWS": f"max({matrix.block}, {TILE} // {width})", "COLS": str(width)}, pieces
    )


def _loop(matrix: Matrix) -> Tiling:
    rows, cols = power_of_two(matrix.rows), power_of_two(matrix.cols)
    knobs = {"WARPS": _knob(cols // 2048, 4, 32), "PER_THREAD": _knob(16, 8, 32), "STAGES": (1, (1, 3))}
    if matrix.is_strided:
        knobs |= {"WARPS": _knob(8, 4, 32), "ROWS": _knob(matrix.block, min(16, rows), min(128, rows))}
        return Tiling(Structure.LOOP, knobs, {"COLS": f"{TILE} // ROWS"})
    block = "1" if cols >= LONG_ROW else f"{TILE} // COLS"
    return Tiling(Structure.LOOP, knobs, {"COLS": f"min({TILE}, {cols})", "ROWS": block})


def _split(matrix: Matrix) -> Tiling:
    """SPLITS programs share each block of rows, so that there are about PROGRAMS in all."""
    loop, rows, cols = _loop(matrix), power_of_two(matrix.rows), power_of_two(matrix.cols)
    knobs = loop.knobs | {"WARPS": _knob(8, 4, 16), "PROGRAMS": _knob(ENOUGH_PROGRAMS, 256, 2048)}
    if (
        matrix.is_strided and not matrix.is_rewritten
    ):  # Else each program holds ROWS by SPLITS partial results.
        knobs["ROWS"] = _knob(256, min(64, rows), min(1024, rows))
    splits = f"max(2, min(PROGRAMS * ROWS // {rows}, {cols} // COLS))"
    return Tiling(Structure.SPLIT, knobs, loop.derived | {"SPLITS": splits})


def _matrix(fusion: Fusion, graph: Graph) -> Matrix:
    rows, cols, stores = graph.hint(fusion.space.rows), graph.hint(fusion.space.cols), fusion.stores()
    loads = [node for node in walk(value for *_, value in stores) if isinstance(node, Load)]
    large = [load for load in loads if is_streamed(load, fusion, graph)]
    return Matrix(
        rows,
        cols,
        is_strided=bool(large) and _fastest(large[0].index) == ROW,
        bytes_read=sum(load.buffer.dtype.itemsize for load in large),
        is_rewritten=any(COL in offset.axes for _, offset, _ in stores),
    )


def is_streamed(load: Load, fusion: Fusion, graph: Graph) -> bool:
    """Whether programs read different parts of it. A small operand, such as a weight, is shared."""
    is_large = 8 * graph.hint(load.buffer.size) > graph.hint(fusion.space.rows * fusion.space.cols)
    return is_large and (COL in load.axes or not fusion.space.reduced)


def _fastest(index: Index) -> object:
    """The variable that moves the index in steps of one."""
    for atom in (atom for atom, factor in index.terms if factor == 1):
        if isinstance(atom, Variable) and atom.source in (ROW, COL):
            return atom.source
        if isinstance(atom, Digit) and atom.divisor == 1:
            return _fastest(atom.base)
    return None


def _knob(guess: int, low: int, high: int) -> Knob:
    """The choices are the powers of two from `low` to `high`."""
    return min(max(guess, low), high), tuple(low << step for step in range((high // low).bit_length()))


def power_of_two(size: int) -> int:
    """The least that is no smaller than the size."""
    return 1 << (size - 1).bit_length()
