"""EVOLVE-BLOCK markers. A reply may change the blocks between them, but not the other lines: the frame."""

import re
from itertools import pairwise, zip_longest

from .lines import MAX_INDENT, Lines, indent_of, non_blank, occurrences
from .replies import NoProgram, defined

MARKER = re.compile(r"\s*+(?:#+|//)\s*+EVOLVE-BLOCK-(START|END)\b")
DOCSTRING = re.compile(r'(?:[ \t]*+(?:#.*+)?\n)*+[ \t]*+r?"""(?s:.*?)"""')
ELISION = re.compile(r"\s*+(#.*)?(\.\.\.|…)|\s*+#.*\b(unchanged|omitted|as before)\b")
MAX_BLOCKS = 100


def split(lines: Lines) -> tuple[list[Lines], list[Lines]]:
    """The frame's pieces, markers included, and the blocks between them. An open block runs to the end."""
    pieces: list[Lines] = [[]]
    for line in lines:
        marker, inside = MARKER.match(line) if "EVOLVE" in line else None, len(pieces) % 2 == 0
        if marker and inside and marker[1] == "END":
            pieces.append([])
        pieces[-1].append(line)
        if marker and not inside and marker[1] == "START":
            pieces.append([])
    if len(pieces) // 2 > MAX_BLOCKS:
        raise NoProgram(f"The program has over {MAX_BLOCKS} EVOLVE-BLOCKs. Join some of them.")
    return pieces[::2] + [[]] * (len(pieces) % 2 == 0), pieces[1::2]


def join(frame: list[Lines], blocks: list[Lines]) -> Lines:
    return [line for piece, block in zip(frame, [*blocks, []], strict=True) for line in piece + block]


def _frame_error(line: str, verb: str = "changes") -> NoProgram:
    return NoProgram(
        f"The reply {verb} this line outside the EVOLVE-BLOCK markers, so it was not applied:\n{line[:200]}\n"
        "Keep the markers and all outside them as they are. New imports and helpers can go inside."
    )


def keep_frame(frame: list[Lines], child: Lines) -> Lines:
    """The child's blocks in this frame. Refuses a child whose frame differs in more than white space."""
    new_frame, new_blocks = split(child)
    for old, new in zip_longest(frame, new_frame, fillvalue=Lines()):
        for was, now in zip_longest(non_blank(old), non_blank(new), fillvalue=""):
            if was.rstrip() != now.rstrip():
                raise _frame_error(now if now and now not in old else was or now)
    return join(frame, new_blocks)


def apply_rewrite(parent: Lines, code: Lines) -> Lines:
    frame, blocks = split(parent)
    if not blocks:
        return [*_aligned(_without_blank_ends(code), []), ""]
    markers = [marker[1] for line in code if (marker := MARKER.match(line))]
    if markers == ["START", "END"] * len(blocks):
        theirs, new = split(code)
        for piece, their_piece in zip(frame, theirs, strict=True):
            _check_piece(_aligned(piece, []), _aligned(their_piece, []))
    else:
        new = [
            _without_blank_ends(block)
            for block in _blocks_without_markers(frame, [x for x in code if not MARKER.match(x)])
        ]
    return join(frame, [_aligned(block, old) for block, old in zip(new, blocks, strict=True)])


def _check_piece(ours: Lines, theirs: Lines) -> None:
    """The reply's piece of the frame may omit whole statements, or mark an omission, but add nothing."""
    our_code, their_code = _significant_lines(ours), _significant_lines(theirs)
    rest, skipped = iter(our_code.items()), list[int]()
    for row, text in their_code.items():
        for our_row, our_text in rest:
            if our_text == text:
                break
            skipped.append(our_row)
        else:
            raise _frame_error(theirs[row])
    skipped += [row for row, _ in rest]
    if their_code and not any(map(ELISION.match, set(theirs) - set(ours))):
        gone, rows = set(skipped), list(our_code)
        for previous, row in pairwise(rows):
            if row in gone and previous not in gone and indent_of(ours[row]):
                raise _frame_error(ours[row], "removes")


def _blocks_without_markers(frame: list[Lines], code: Lines) -> list[Lines]:
    """The blocks of a reply that has no markers: what is left after removing any copy of the frame."""
    rows, texts = list(found := _significant_lines(code)), list(found.values())
    head, *middle, tail = (list(_significant_lines(piece).values()) for piece in frame)
    imports = (
        i for i, text in enumerate(texts) if text not in head or not text.startswith(("import", "from"))
    )
    at = len(head) if texts[: len(head)] == head else next(imports, len(texts))
    start, blocks = rows[at - 1] + 1 if at else 0, []
    for piece in middle:
        if not piece or (offset := next(occurrences(texts[at:], piece), None)) is None:
            raise NoProgram(f"The program has {len(frame) - 1} EVOLVE-BLOCKs. Send each between its markers.")
        blocks.append(code[start : rows[at + offset]])
        at += offset + len(piece)
        start = rows[at - 1] + 1
    has_tail = tail and texts[at:][-len(tail) :] == tail
    blocks.append(code[start : rows[-len(tail)] if has_tail else None])
    for piece, block, step in ((frame[0], blocks[0], 1), (frame[-1], blocks[-1], -1)):
        if defined("\n".join(piece)) & defined("\n".join(block)):  # The frame is there, but not as it was.
            pairs = zip_longest(rows[::step], list(_significant_lines(piece).values())[::step])
            raise _frame_error(
                next((code[i] for i, text in pairs if i is not None and found[i] != text), block[0])
            )
    return blocks


def _significant_lines(lines: Lines) -> dict[int, str]:
    """The code of each line, by row, without comments, spacing or a docstring at the top."""
    docstring = DOCSTRING.match("\n".join(lines))
    first = docstring[0].count("\n") + 1 if docstring else 0
    texts = ("".join(line.partition("#")[0].replace("'", '"').split()) for line in lines)
    return {row: text for row, text in enumerate(texts) if row >= first and text not in ("", "...")}


def _aligned(new: Lines, old: Lines) -> Lines:
    """Shifted so that its code starts in the column where the old code did."""
    ours, theirs = (
        next((indent_of(line) for line in lines if line.strip()[:1] not in ("", "#")), "")
        for lines in (old, new)
    )
    if len(ours) > MAX_INDENT:
        raise NoProgram(f"A block is indented by over {MAX_INDENT} characters. Change it with edits.")
    return [ours + line[len(theirs) :] if line.strip() and line.startswith(theirs) else line for line in new]


def _without_blank_ends(lines: Lines) -> Lines:
    rows = [row for row, line in enumerate(lines) if line.strip()]
    return lines[rows[0] : rows[-1] + 1] if rows else []
