"""From a parent and a reply to the child. The frame, all that lies outside the blocks, never changes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, pairwise, zip_longest

from .program import MAX_BYTES, MAX_LINES
from .replies import ENTRY, FORMS, Edit, NoProgram, defined, idea, parse, program_among

__all__ = ["NoProgram", "apply_reply", "idea"]

Lines = list[str]
MARKER = re.compile(r"\s*+(?:#+|//)\s*+EVOLVE-BLOCK-(START|END)\b")
DOCSTRING = re.compile(r'(?:[ \t]*+(?:#.*+)?\n)*+[ \t]*+r?"""(?s:.*?)"""')
ELISION = re.compile(r"\s*+(#.*)?(\.\.\.|…)|\s*+#.*\b(unchanged|omitted|as before)\b")
MAX_MATCHES = 100
MAX_BLOCKS = 100
MAX_DEPTHS = 100  # Different margins in one SEARCH.
MAX_MARGIN = 400  # Characters. Shifting copies a margin to every new line.
MAX_LINES_READ = 500_000  # Each edit reads the whole program.
LINE_LENGTH = 20  # So many characters take about as long to read as one more line.


def apply_reply(parent: str, reply: str, cut_short: bool = False) -> str:
    """With no parent, the reply's program is taken as it is."""
    if cut_short:  # Even code that looks whole may be a draft, or the first of several edits.
        raise NoProgram(
            "The reply was cut short at the limit on tokens. Send a shorter one, with less prose."
        )
    parts, lines = parse(reply), parent.split("\n")
    if len(lines) > MAX_LINES:
        raise NoProgram(f"A program of over {MAX_LINES:,} lines cannot be changed. Start from a shorter one.")
    longest = [*lines, *(line for edit in parts.edits for line in edit.replace)]
    if len(parts.edits[1:]) * (len(longest) + sum(map(len, longest)) // LINE_LENGTH) > MAX_LINES_READ:
        raise NoProgram(f"{len(parts.edits)} edits are too many for so long a program. Send fewer.")
    if parts.edits and parent.strip():
        for number, edit in enumerate(parts.edits, 1):
            lines = _edited(lines, edit, f"Edit {number} of {len(parts.edits)}")
    elif parts.edits and not parts.fences:
        raise NoProgram("There is no program to edit here. Send the whole program in one code fence.")
    else:
        lines = _rewritten(lines, program_among(parts.fences, parent).split("\n"))
    child = "\n".join(lines)
    if len(child) > MAX_BYTES:
        raise NoProgram(f"The program is over {MAX_BYTES:,} characters. Send a shorter one.")
    if (entry := ENTRY.search(parent)) and (name := defined(entry[1].strip()).pop()) not in child:
        raise NoProgram(f"The reply leaves the program with no `{name}`. {FORMS}")
    return child


def _split(lines: Lines) -> tuple[list[Lines], list[Lines]]:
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


def _join(frame: list[Lines], blocks: list[Lines]) -> Lines:
    return [line for piece, block in zip(frame, [*blocks, []], strict=True) for line in piece + block]


def _outside(line: str, verb: str = "changes") -> NoProgram:
    return NoProgram(
        f"The reply {verb} this line outside the EVOLVE-BLOCK markers, so it was not applied:\n{line[:200]}\n"
        "Keep the markers and all outside them as they are. New imports and helpers can go inside."
    )


def _edited(lines: Lines, edit: Edit, name: str) -> Lines:
    if not _filled(edit.search):
        raise NoProgram(f"{name} has an empty SEARCH. To add lines, search for a neighbour and repeat it.")
    frame, blocks = _split(lines)
    places = list(islice(_by_lines(lines, edit), MAX_MATCHES)) or list(
        islice(_in_line(lines, edit), MAX_MATCHES)
    )
    if not places:
        raise NoProgram(
            f"{name} matches nothing, so no edit was applied. Its SEARCH is:\n{_quote(edit.search)}\n"
            f"The nearest lines are:\n{_quote(_nearest(lines, _filled(edit.search)))}"
        )
    if blocks and len(places) > 1:
        free = _join([[""] * len(piece) for piece in frame], [["free"] * len(block) for block in blocks])
        places = [place for place in places if any(free[place[0]])] or places[:1]
    if len(places) > 1:
        exact = {span.start for span, _ in islice(_by_lines(lines, edit, str.rstrip), MAX_MATCHES)}
        places = [place for place in places if place[0].start in exact] or places
    if len(places) > 1:
        where = ", ".join(str(span.start + 1) for span, _ in places[:8])
        raise NoProgram(
            f"{name} is ambiguous, so no edit was applied: it matches at lines {where}. "
            f"Add lines to its SEARCH until it matches once:\n{_quote(edit.search)}"
        )
    span, whole = places[0]
    child = lines[: span.start] + _replacement(whole, lines[span]) + lines[span.stop :]
    if not blocks:
        return child
    new_frame, new_blocks = _split(child)
    for old, new in zip_longest(frame, new_frame, fillvalue=Lines()):
        for was, now in zip_longest(_filled(old), _filled(new), fillvalue=""):
            if was.rstrip() != now.rstrip():
                raise _outside(now if now and now not in old else was or now)
    return _join(frame, new_blocks)


def _by_lines(
    lines: Lines, edit: Edit, trim: Callable[[str], str] = str.strip
) -> Iterator[tuple[slice, Edit]]:
    """Where the SEARCH stands, whatever the blank lines and the spaces at either end of a line."""
    rows = [i for i, line in enumerate(lines) if line.strip()]
    wanted = [trim(line) for line in _filled(edit.search)]
    for at in _runs([trim(lines[i]) for i in rows], wanted):
        yield slice(rows[at], rows[at + len(wanted) - 1] + 1), edit


def _in_line(lines: Lines, edit: Edit) -> Iterator[tuple[slice, Edit]]:
    """A SEARCH for part of a line, such as a knob without its comment, widened to the whole line."""
    search, replace = _filled(edit.search), _filled(edit.replace) or [""]
    if len(search) > 1 or len(part := search[0].strip()) > 1000:
        return
    # The word's start is checked last, since a pattern that begins with plain text is found quickly.
    starts_word = rf"(?<!\w(?s:.{{{len(part)}}}))" * part[0].isalnum()
    pattern = re.compile(re.escape(part) + r"\b" * part[-1].isalnum() + starts_word)
    for i, line in enumerate(lines):
        for found in islice(pattern.finditer(line), 2) if part in line else ():  # Two are ambiguous.
            before, after = line[: found.start()], line[found.end() :]
            new = [_margin(replace[0]) + before.lstrip() + replace[0].lstrip(), *replace[1:]]
            if not after.lstrip().startswith("#"):
                new[-1] += after
            elif "#" not in replace[0]:
                new[0] += after
            yield slice(i, i + 1), Edit([_margin(search[0]) + line.lstrip()], new)


def _runs(lines: Lines, wanted: Lines) -> Iterator[int]:
    text, needle = "\n".join(["", *lines, ""]), "\n".join(["", *wanted, ""])
    at, row, counted = -1, 0, 0
    while (at := text.find(needle, at + 1)) >= 0:
        row, counted = row + text.count("\n", counted, at), at
        yield row


def _replacement(edit: Edit, found: Lines) -> Lines:
    """The new lines, indented as the program is, where the edit was not."""
    search, found, new = _filled(edit.search), _filled(found), list(edit.replace)
    for end, blanks in ((0, edit.search), (-1, edit.search[::-1])):  # These blank lines were not matched.
        for line in blanks:
            if line.strip() or not new or new[end].strip():
                break
            new.pop(end)
    if not _filled(new) or not _shares_shift(search, found, _filled(new)):
        return new
    ours, theirs = [_margin(line) for line in search], [_margin(line) for line in found]
    if len(set(ours)) > MAX_DEPTHS or max(map(len, theirs)) > MAX_MARGIN:
        raise NoProgram("An edit is indented unlike the program, and too deeply to shift. Indent it alike.")
    if len(ours) > 1 and ours[1:] == theirs[1:]:  # Only the first line is off, as when a reply is trimmed.
        first = new.index(_filled(new)[0])
        if _margin(new[first]) == ours[0]:
            new[first] = theirs[0] + new[first].lstrip()
        return new
    margins = dict(zip(ours[::-1], theirs[::-1], strict=True))
    return [_moved(line, margins) for line in new]


def _shares_shift(search: Lines, found: Lines, new: Lines) -> bool:
    """Whether the replacement is shifted as its SEARCH is. It is, unless it fits the program better."""
    if list(map(_margin, search)) == list(map(_margin, found)):
        return False
    if _margin(new[0]) != _margin(found[0]) or new == found:  # An edit is meant to change something.
        return True
    # It starts where the old lines did, but may do so by chance, if it leaves or enters a block.
    outermost = [min(map(_margin, lines), key=len) for lines in (new, search, found)]
    return outermost[0] == outermost[1] != outermost[2] or _margin(new[0]) == _margin(search[0])


def _moved(line: str, margins: dict[str, str]) -> str:
    if not line.strip():
        return line
    if known := [margin for margin in margins if line.startswith(margin)]:
        old = max(known, key=len)
        return margins[old] + line[len(old) :]
    old = min(margins, key=len)
    return margins[old][: max(len(margins[old]) - len(old) + len(_margin(line)), 0)] + line.lstrip()


def _nearest(lines: Lines, search: Lines) -> Lines:
    """The stretch of the program that shares the most words with the SEARCH, line by line."""
    lines, votes = _filled(lines)[:20_000], Counter[int]()
    wanted = [set(re.findall(r"\w+", line[:200])) for line in search[:12]]
    for row, line in enumerate(lines):
        words = set(re.findall(r"\w+", line[:200]))
        for offset, theirs in enumerate(wanted):
            if shared := len(words & theirs):
                votes[max(row - offset, 0)] += 100 * shared**2 // (len(words) + len(theirs) - shared)
    start = max(votes, key=votes.__getitem__, default=0)
    return lines[max(start - 1, 0) : start + len(search) + 1]


def _rewritten(parent: Lines, code: Lines) -> Lines:
    frame, blocks = _split(parent)
    if not blocks:
        return [*_aligned(_trimmed(code), []), ""]
    markers = [marker[1] for line in code if (marker := MARKER.match(line))]
    if markers == ["START", "END"] * len(blocks):
        theirs, new = _split(code)
        for piece, their_piece in zip(frame, theirs, strict=True):
            _check_piece(_aligned(piece, []), _aligned(their_piece, []))
    else:
        new = [_trimmed(block) for block in _unmarked(frame, [x for x in code if not MARKER.match(x)])]
    return _join(frame, [_aligned(block, old) for block, old in zip(new, blocks, strict=True)])


def _check_piece(ours: Lines, theirs: Lines) -> None:
    """Their piece of the frame may leave out whole statements, or what it says it does, and add nothing."""
    our_code, their_code = _code(ours), _code(theirs)
    rest, skipped = iter(our_code.items()), list[int]()
    for row, text in their_code.items():
        for our_row, our_text in rest:
            if our_text == text:
                break
            skipped.append(our_row)
        else:
            raise _outside(theirs[row])
    skipped += [row for row, _ in rest]
    if their_code and not any(map(ELISION.match, set(theirs) - set(ours))):
        gone, rows = set(skipped), list(our_code)
        for previous, row in pairwise(rows):
            if row in gone and previous not in gone and _margin(ours[row]):
                raise _outside(ours[row], "removes")


def _unmarked(frame: list[Lines], code: Lines) -> list[Lines]:
    """The blocks of a reply without markers: what is left once the frame is found in it, or found absent."""
    rows, texts = list(found := _code(code)), list(found.values())
    head, *middle, tail = (list(_code(piece).values()) for piece in frame)
    imports = (
        i for i, text in enumerate(texts) if text not in head or not text.startswith(("import", "from"))
    )
    at = len(head) if texts[: len(head)] == head else next(imports, len(texts))
    start, blocks = rows[at - 1] + 1 if at else 0, []
    for piece in middle:
        if not piece or (offset := next(_runs(texts[at:], piece), None)) is None:
            raise NoProgram(f"The program has {len(frame) - 1} EVOLVE-BLOCKs. Send each between its markers.")
        blocks.append(code[start : rows[at + offset]])
        at += offset + len(piece)
        start = rows[at - 1] + 1
    has_tail = tail and texts[at:][-len(tail) :] == tail
    blocks.append(code[start : rows[-len(tail)] if has_tail else None])
    for piece, block, step in ((frame[0], blocks[0], 1), (frame[-1], blocks[-1], -1)):
        if defined("\n".join(piece)) & defined("\n".join(block)):  # The frame is there, but not as it was.
            pairs = zip_longest(rows[::step], list(_code(piece).values())[::step])
            raise _outside(
                next((code[i] for i, text in pairs if i is not None and found[i] != text), block[0])
            )
    return blocks


def _code(lines: Lines) -> dict[int, str]:
    """What each line says, by row, apart from comments, spacing and a docstring at the top."""
    docstring = DOCSTRING.match("\n".join(lines))
    first = docstring[0].count("\n") + 1 if docstring else 0
    texts = ("".join(line.partition("#")[0].replace("'", '"').split()) for line in lines)
    return {row: text for row, text in enumerate(texts) if row >= first and text not in ("", "...")}


def _aligned(new: Lines, old: Lines) -> Lines:
    """Shifted so that its code starts in the column where the old code did."""
    ours, theirs = (
        next((_margin(line) for line in lines if line.strip()[:1] not in ("", "#")), "")
        for lines in (old, new)
    )
    if len(ours) > MAX_MARGIN:
        raise NoProgram(f"A block is indented by over {MAX_MARGIN} characters. Change it with edits.")
    return [ours + line[len(theirs) :] if line.strip() and line.startswith(theirs) else line for line in new]


def _trimmed(lines: Lines) -> Lines:
    rows = [row for row, line in enumerate(lines) if line.strip()]
    return lines[rows[0] : rows[-1] + 1] if rows else []


def _filled(lines: Lines) -> Lines:
    return [line for line in lines if line.strip()]


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _quote(lines: Lines) -> str:
    return "\n".join([line[:200] for line in lines[:20]] + ["..."] * (len(lines) > 20))
