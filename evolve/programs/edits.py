"""Applies a model's reply to a parent program: SEARCH/REPLACE edits, or a rewrite of the whole."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from . import markers
from .lines import MAX_INDENT, Lines, indent_of, non_blank, occurrences
from .program import MAX_BYTES, MAX_LINES
from .replies import ENTRY_POINTS, FORMS, Edit, NoProgram, entry_point, parse, program_among

MAX_MATCHES = 100
MAX_DEPTHS = 100  # Different indents in one SEARCH.
MAX_LINES_READ = 500_000  # Each edit reads the whole program.
LINE_LENGTH = 20  # This many characters take about as long to read as one more line.


def apply_reply(
    parent: str, reply: str, cut_short: bool = False, entry_points: Sequence[str] = ENTRY_POINTS
) -> str:
    """The child. It must keep the parent's entry point: the first of `entry_points` that it defines."""
    if cut_short:  # Even code that looks whole may be a draft, or the first of several edits.
        raise NoProgram(
            "The reply was cut short at the limit on tokens. Send a shorter one, with less prose."
        )
    parts, lines = parse(reply, entry_points), parent.split("\n")
    if len(lines) > MAX_LINES:
        raise NoProgram(f"A program of over {MAX_LINES:,} lines cannot be changed. Start from a shorter one.")
    longest = [*lines, *(line for edit in parts.edits for line in edit.replace)]
    if len(parts.edits[1:]) * (len(longest) + sum(map(len, longest)) // LINE_LENGTH) > MAX_LINES_READ:
        raise NoProgram(f"{len(parts.edits)} edits are too many for so long a program. Send fewer.")
    if parts.edits and parent.strip():
        for number, edit in enumerate(parts.edits, 1):
            lines = _apply_edit(lines, edit, f"Edit {number} of {len(parts.edits)}")
    elif parts.edits and not parts.fences:
        raise NoProgram("There is no program to edit here. Send the whole program in one code fence.")
    else:
        lines = markers.apply_rewrite(lines, program_among(parts.fences, parent, entry_points).split("\n"))
    child = "\n".join(lines)
    if len(child) > MAX_BYTES:
        raise NoProgram(f"The program is over {MAX_BYTES:,} characters. Send a shorter one.")
    if (name := entry_point(parent, entry_points)) and name not in child:
        raise NoProgram(f"The reply leaves the program with no `{name}`. {FORMS}")
    return child


def _apply_edit(lines: Lines, edit: Edit, name: str) -> Lines:
    if not non_blank(edit.search):
        raise NoProgram(f"{name} has an empty SEARCH. To add lines, search for a neighbour and repeat it.")
    frame, blocks = markers.split(lines)
    places = list(islice(_line_matches(lines, edit), MAX_MATCHES))
    places = places or list(islice(_partial_line_matches(lines, edit), MAX_MATCHES))
    if not places:
        raise NoProgram(
            f"{name} matches nothing, so no edit was applied. Its SEARCH is:\n{_quote(edit.search)}\n"
            f"The nearest lines are:\n{_quote(_nearest(lines, non_blank(edit.search)))}"
        )
    if blocks and len(places) > 1:
        free = markers.join(
            [[""] * len(piece) for piece in frame], [["free"] * len(block) for block in blocks]
        )
        places = [place for place in places if any(free[place[0]])] or places[:1]
    if len(places) > 1:
        exact = {span.start for span, _ in islice(_line_matches(lines, edit, str.rstrip), MAX_MATCHES)}
        places = [place for place in places if place[0].start in exact] or places
    if len(places) > 1:
        where = ", ".join(str(span.start + 1) for span, _ in places[:8])
        raise NoProgram(
            f"{name} is ambiguous, so no edit was applied: it matches at lines {where}. "
            f"Add lines to its SEARCH until it matches once:\n{_quote(edit.search)}"
        )
    span, whole = places[0]
    child = lines[: span.start] + _replacement(whole, lines[span]) + lines[span.stop :]
    return markers.keep_frame(frame, child) if blocks else child


def _line_matches(
    lines: Lines, edit: Edit, trim: Callable[[str], str] = str.strip
) -> Iterator[tuple[slice, Edit]]:
    """Where the SEARCH matches, ignoring blank lines and the spaces at either end of a line."""
    rows = [i for i, line in enumerate(lines) if line.strip()]
    wanted = [trim(line) for line in non_blank(edit.search)]
    for at in occurrences([trim(lines[i]) for i in rows], wanted):
        yield slice(rows[at], rows[at + len(wanted) - 1] + 1), edit


def _partial_line_matches(lines: Lines, edit: Edit) -> Iterator[tuple[slice, Edit]]:
    """A SEARCH for part of a line, such as a knob without its comment, widened to the whole line."""
    search, replace = non_blank(edit.search), non_blank(edit.replace) or [""]
    if len(search) > 1 or len(part := search[0].strip()) > 1000:
        return
    # The word's start is checked last, since a pattern that begins with plain text is found quickly.
    starts_word = rf"(?<!\w(?s:.{{{len(part)}}}))" * part[0].isalnum()
    pattern = re.compile(re.escape(part) + r"\b" * part[-1].isalnum() + starts_word)
    for i, line in enumerate(lines):
        for found in islice(pattern.finditer(line), 2) if part in line else ():  # Two are ambiguous.
            before, after = line[: found.start()], line[found.end() :]
            new = [indent_of(replace[0]) + before.lstrip() + replace[0].lstrip(), *replace[1:]]
            if not after.lstrip().startswith("#"):
                new[-1] += after
            elif "#" not in replace[0]:
                new[0] += after
            yield slice(i, i + 1), Edit([indent_of(search[0]) + line.lstrip()], new)


def _replacement(edit: Edit, found: Lines) -> Lines:
    """The new lines, re-indented to match the program if the edit's indentation differs."""
    search, found, new = non_blank(edit.search), non_blank(found), list(edit.replace)
    for end, blanks in ((0, edit.search), (-1, edit.search[::-1])):  # These blank lines were not matched.
        for line in blanks:
            if line.strip() or not new or new[end].strip():
                break
            new.pop(end)
    if not non_blank(new) or not _shares_shift(search, found, non_blank(new)):
        return new
    ours, theirs = [indent_of(line) for line in search], [indent_of(line) for line in found]
    if len(set(ours)) > MAX_DEPTHS or max(map(len, theirs)) > MAX_INDENT:
        raise NoProgram("An edit is indented unlike the program, and too deeply to shift. Indent it alike.")
    if len(ours) > 1 and ours[1:] == theirs[1:]:  # Only the first line is off, as when a reply is trimmed.
        first = new.index(non_blank(new)[0])
        if indent_of(new[first]) == ours[0]:
            new[first] = theirs[0] + new[first].lstrip()
        return new
    indents = dict(zip(ours[::-1], theirs[::-1], strict=True))
    return [_reindented(line, indents) for line in new]


def _shares_shift(search: Lines, found: Lines, new: Lines) -> bool:
    """Whether the replacement is shifted as its SEARCH is. It is, unless it fits the program better."""
    if list(map(indent_of, search)) == list(map(indent_of, found)):
        return False
    if indent_of(new[0]) != indent_of(found[0]) or new == found:  # An edit is meant to change something.
        return True
    # It starts where the old lines did, but may do so by chance, if it leaves or enters a block.
    outermost = [min(map(indent_of, lines), key=len) for lines in (new, search, found)]
    return outermost[0] == outermost[1] != outermost[2] or indent_of(new[0]) == indent_of(search[0])


def _reindented(line: str, indents: dict[str, str]) -> str:
    if not line.strip():
        return line
    if known := [indent for indent in indents if line.startswith(indent)]:
        old = max(known, key=len)
        return indents[old] + line[len(old) :]
    old = min(indents, key=len)
    return indents[old][: max(len(indents[old]) - len(old) + len(indent_of(line)), 0)] + line.lstrip()


def _nearest(lines: Lines, search: Lines) -> Lines:
    """The stretch of the program that shares the most words with the SEARCH, line by line."""
    lines, votes = non_blank(lines)[:20_000], Counter[int]()
    wanted = [set(re.findall(r"\w+", line[:200])) for line in search[:12]]
    for row, line in enumerate(lines):
        words = set(re.findall(r"\w+", line[:200]))
        for offset, theirs in enumerate(wanted):
            if shared := len(words & theirs):
                votes[max(row - offset, 0)] += 100 * shared**2 // (len(words) + len(theirs) - shared)
    start = max(votes, key=votes.__getitem__, default=0)
    return lines[max(start - 1, 0) : start + len(search) + 1]


def _quote(lines: Lines) -> str:
    return "\n".join([line[:200] for line in lines[:20]] + ["..."] * (len(lines) > 20))
