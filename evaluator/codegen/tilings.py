"""The structures that suit a kernel, the most promising first, each with its knobs and a first guess."""

from dataclasses import dataclass, field, replace
from typing import Literal

from .expressions import COL, ROW, Load, walk
from .fusion import Fusion
from .graph import Graph
from .indexing import Digit, Index, Variable

Structure = Literal["pointwise", "rows on chip", "rows on chip in pieces", "a loop over rows", "split rows"]
Knob = tuple[int, tuple[int, ...]]  # The first guess, and the choices.

TILE = "32 * WARPS * PER_THREAD"
MAX_ON_CHIP = 1 << 16  # As many elements as an SM has registers.
MAX_PIECES = 12
ENOUGH_PROGRAMS = 512  # A few for each SM of a large GPU.
STRIDED_ROWS = 64  # Neighbouring rows in a tile, where it is they that are contiguous in memory.


@dataclass(frozen=True)
class Tiling:
    """A program of the kernel works on a tile of ROWS by COLS elements at a time."""

    structure: Structure
    knobs: dict[str, Knob]
    derived: dict[str, str] = field(default_factory=dict)  # The other constants, in terms of the knobs.
    pieces: int = 0  # The tiles that hold a row on chip.


def tilings(fusion: Fusion, graph: Graph) -> list[Tiling]:
    if not fusion.space.reduced:
        return [
            Tiling("pointwise", {"WARPS": _knob(4, 2, 16), "PER_THREAD": _knob(8, 4, 32)}, {"ROWS": TILE})
        ]
    rows, cols = graph.hint(fusion.space.rows), graph.hint(fusion.space.cols)
    is_strided = _is_strided(fusion, graph)
    programs, length = (-(-rows // STRIDED_ROWS), cols * STRIDED_ROWS) if is_strided else (rows, cols)
    on_chip = _on_chip(cols, is_strided) if fusion.space.cols.is_number and length <= MAX_ON_CHIP else []
    loop = _loop(rows, cols, is_strided)
    found = [loop, *on_chip] if length > MAX_ON_CHIP * 3 // 4 else on_chip + [loop] * (length > 2048)
    if programs < 2 * ENOUGH_PROGRAMS and length >= 1 << 14:
        split = _split(loop, programs, length)
        found = [split, *found] if programs < ENOUGH_PROGRAMS // 4 else [*found, split]
    return found or [loop]


def _on_chip(cols: int, is_strided: bool) -> list[Tiling]:
    """Triton's tiles are powers of two. Several narrow ones waste fewer lanes than one that is padded."""
    padded, exact = power_of_two(cols), cols & -cols
    width = exact if exact >= 16 and cols // exact <= MAX_PIECES else padded // 8
    whole = _in_registers(padded, 1, is_strided)
    if is_strided or width < 16 or cols > padded - width:
        return [whole]
    return [_in_registers(width, -(-cols // width), is_strided), whole]


def _in_registers(width: int, pieces: int, is_strided: bool) -> Tiling:
    structure: Structure = "rows on chip" if pieces == 1 else "rows on chip in pieces"
    length = width * pieces * (16 if is_strided else 1)
    warps = min(max(power_of_two(length) // 512, 4), 32)
    if length >= 8192:  # One row is enough work for a program.
        knobs = {"WARPS": _knob(warps, max(4, power_of_two(length) // 4096), 32)}
        return Tiling(structure, knobs, {"ROWS": "16" if is_strided else "1", "COLS": str(width)}, pieces)
    most = 128 // power_of_two(pieces)
    knobs = {
        "WARPS": _knob(warps, 1, 16),
        "PER_THREAD": _knob(min(most // 2, 16), most // 16 or 2, min(most, 32)),
    }
    derived = {"ROWS": f"max({16 if is_strided else 1}, {TILE} // {width})", "COLS": str(width)}
    return Tiling(structure, knobs, derived, pieces)


def _loop(rows: int, cols: int, is_strided: bool) -> Tiling:
    warps = 8 if is_strided else power_of_two(cols) // 2048
    knobs = {"WARPS": _knob(warps, 4, 32), "PER_THREAD": _knob(16, 8, 32), "STAGES": (1, (1, 3))}
    if is_strided:
        knobs["ROWS"] = _knob(STRIDED_ROWS, min(16, power_of_two(rows)), min(256, power_of_two(rows)))
        return Tiling("a loop over rows", knobs, {"COLS": f"{TILE} // ROWS"})
    derived = {"COLS": f"min({TILE}, {power_of_two(cols)})", "ROWS": f"{TILE} // COLS"}
    return Tiling("a loop over rows", knobs, derived)


def _split(loop: Tiling, programs: int, length: int) -> Tiling:
    splits = max(2, min(ENOUGH_PROGRAMS // power_of_two(programs), power_of_two(length) // 4096))
    knobs = {"WARPS": _knob(8, 4, 16), "SPLITS": _knob(splits, max(2, splits // 2), 4 * splits)}
    return replace(loop, structure="split rows", knobs=loop.knobs | knobs)


def _is_strided(fusion: Fusion, graph: Graph) -> bool:
    """Whether memory is contiguous from one row to the next, and not along a row, in the largest input."""
    loads = [node for node in walk(value for *_, value in fusion.stores()) if isinstance(node, Load)]
    largest = max(loads, key=lambda load: (COL in load.axes, graph.hint(load.buffer.size)), default=None)
    return bool(largest and _fastest(largest.index) == ROW)


def _fastest(index: Index) -> object:
    """The variable that moves the index in steps of one."""
    for atom in (atom for atom, factor in index.terms if factor == 1):
        if isinstance(atom, Variable) and atom.source in (ROW, COL):
            return atom.source
        if isinstance(atom, Digit) and atom.divisor == 1:
            return _fastest(atom.base)
    return None


def _knob(guess: int, low: int, high: int) -> Knob:
    return min(max(guess, low), high), tuple(low << step for step in range((high // low).bit_length()))


def power_of_two(size: int) -> int:
    """The least that is no smaller than the size."""
    return 1 << (size - 1).bit_length()
