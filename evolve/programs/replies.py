"""Parses a model's reply into prose, SEARCH/REPLACE edits and fenced code, and drops its reasoning."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

MAX_LINES = 20_000
MAX_PIECES = 200  # Edits, or fences.
IDEA_LENGTH = 200

THOUGHT = re.compile(
    r"^[ \t]*+(?:(?P<fence>```)|(?P<edit><{7}|>{7}))"  # In code, a tag is only text.
    r"|[`\"']</?think>[`\"']"  # And so it is in quotes.
    r"|<(?P<slash>/?)(?:think|thinking|thought)>",
    re.MULTILINE,
)
SEARCH = re.compile(r"\s*<{4,9} ?SEARCH>?\s*$", re.IGNORECASE)
DIVIDER = re.compile(r"\s*={4,9}\s*$")
REPLACE = re.compile(r"\s*>{4,9} ?REPLACE(`{3,})?\s*$", re.IGNORECASE)
STRAY_MARKER = re.compile(r"\s*(<{4,9}( ?[A-Z]+)?|>{4,9} ?[A-Z]+)\s*$")
OPENING = re.compile(
    r"(?>(?:[^`]*[:.]|[ \t]*+[-*])?[ \t]*+(?P<bar>`{3,}+|~{3,}+))[ \t]*+(?P<label>[^`\s]*+)[^`]*+$"
)
IDEA = re.compile(r"^[ \t>#*_`-]*+idea[*_`]*+[ \t]*+(?::|$)[*_` \t]*+", re.IGNORECASE | re.MULTILINE)
ENTRY_POINTS = ("custom_kernel", "ModelNew")  # What a program defines, unless its task names something else.
DEFINITION = re.compile(r"^(?:(?:def|class) +(\w+)|(\w++) *+(?::[^=\n]*+)?=(?!=))", re.MULTILINE)
PYTHON_START = re.compile(r'\s*+(import |from \S+ import |def |class |@|"""|#(?![# ])|# EVOLVE|\w+ = )')
NOT_PYTHON = {"bash", "sh", "shell", "console", "text", "output", "json", "ptx", "c", "cpp", "c++", "cuda"}

FORMS = (
    "Send the whole program in one code fence, or edits in this form:\n"
    "<<<<<<< SEARCH\nlines of the program\n=======\ntheir replacement\n>>>>>>> REPLACE"
)


class NoProgram(Exception):
    """The reply gives no program. The message says how to repair it."""


@dataclass(frozen=True)
class Edit:
    search: list[str]
    replace: list[str]


@dataclass(frozen=True)
class Fence:
    label: str
    code: str


@dataclass
class Parts:
    prose: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    fences: list[Fence] = field(default_factory=list)


def clean(text: str) -> str:
    """Removes NULs and replaces lone surrogates, which JSON can carry but files and compilers refuse."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text.replace("\0", ""))


def entry_point(code: str, names: Sequence[str]) -> str | None:
    """The first of these names that the code defines, at any indentation."""
    name = "|".join(map(re.escape, names))
    found = re.search(rf"^[ \t]*+(?:(?:def|class) ({name})\b|({name}) *=)", code, re.MULTILINE)
    return found and (found[1] or found[2])


def parse(reply: str, entry_points: Sequence[str]) -> Parts:
    lines, parts = _answer(reply).split("\n"), Parts()
    if len(lines) > MAX_LINES:
        raise NoProgram(f"The reply has over {MAX_LINES:,} lines. Send a shorter one.")
    _scan(iter(lines), parts)
    if len(parts.edits) + len(parts.fences) > MAX_PIECES:
        raise NoProgram(
            f"The reply has over {MAX_PIECES} edits and fences. Send the whole program in one fence."
        )
    if not parts.edits and not parts.fences:
        bare = "\n".join(line for line in lines if not line.startswith("Idea:"))
        closed = bare.count("EVOLVE-BLOCK-START") == bare.count("EVOLVE-BLOCK-END")
        if closed and PYTHON_START.match(bare) and entry_point(bare, entry_points):
            parts.fences.append(Fence("", bare))
    return parts


def idea(reply: str) -> str:
    """What the reply says that it tried, in one line."""
    parts = Parts()
    with contextlib.suppress(NoProgram):  # The prose ahead of a fault still counts.
        _scan(iter(_answer(reply).split("\n")[:MAX_LINES]), parts)
    prose = "\n".join(parts.prose).strip()
    if stated := IDEA.search(prose):
        line = prose[stated.end() :].lstrip().partition("\n")[0]
    elif PYTHON_START.match(prose):
        line = ""
    else:
        first = next((line for line in parts.prose if re.match(r"(?!#)\W*+\w++\W++\w", line)), "")
        line = re.split(r"(?<=[.!?])\s", first.lstrip(" \t-*>"), maxsplit=1)[0]
    line = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", line).strip(" *")
    return line if len(line) <= IDEA_LENGTH else line[: IDEA_LENGTH - 3].rstrip() + "..."


def program_among(fences: list[Fence], parent: str, entry_points: Sequence[str]) -> str:
    """The code that the reply means as its answer, and not a quotation, a draft or a command to run."""
    fences = [f for f in fences if f.code.strip() and not re.search(r"^@@ ", f.code, re.MULTILINE)]
    if not fences:
        raise NoProgram(f"The reply holds no program and no edits. {FORMS}")
    python = [f.code for f in fences if f.label not in NOT_PYTHON or entry_point(f.code, entry_points)]
    codes = python or [f.code for f in fences]
    marked = [code for code in codes if "EVOLVE-BLOCK-START" in code]
    if len(marked) == "".join(marked).count("EVOLVE-BLOCK-START") == parent.count("EVOLVE-BLOCK-START") > 1:
        return "\n".join(marked)  # A fence for each block.
    whole = [code for code in codes if entry_point(code, entry_points)] or marked or codes
    whole = [code for code in whole if code.strip() not in parent] or whole
    longest = max(map(len, whole))
    chosen = [code for code in whole if 2 * len(code) > longest][-1]
    return _with_earlier_parts(chosen, codes[: codes.index(chosen)])


def defined(code: str) -> set[str]:
    return {function or constant for function, constant in DEFINITION.findall(code)}


def _with_earlier_parts(code: str, earlier: list[str]) -> str:
    """A program may span several fences: its imports, then a kernel, then the function that launches it."""
    if "EVOLVE-BLOCK" in code:
        return code
    has, uses = _bound_names(code), set(re.findall(r"\w+", code))
    for part in reversed(earlier):
        if (_bound_names(part) - has) & uses and not defined(part) & has:
            code = f"{part}\n\n\n{code}"
            has |= _bound_names(part)
            uses |= set(re.findall(r"\w+", part))
    return code


def _bound_names(code: str) -> set[str]:
    imports = " ".join(re.findall(r"^(?:from \S++ )?import (.*)", code, re.MULTILINE))
    return defined(code) | set(re.findall(r"\w+", imports))


@functools.lru_cache(maxsize=1)  # For the idea, and then for the code.
def _answer(reply: str) -> str:
    """The reply without its <think> text, which may hold drafts. The opening tag may be missing."""
    text = re.sub(r"\r\n?", "\n", clean(reply)).removeprefix("\ufeff")
    kept: list[str] = []
    start, thinking, fenced, editing = 0, False, False, False
    for tag in THOUGHT.finditer(text):
        in_code = (fenced or editing) and not thinking
        if tag["fence"]:
            fenced = not fenced
        elif tag["edit"]:
            editing = "<" in tag["edit"]
        elif tag["slash"] and (not in_code or text[tag.start() - 1] == "\n"):
            kept = kept if thinking else []
            start, thinking, fenced, editing = tag.end(), False, False, False
        elif tag["slash"] == "" and not thinking and not in_code:
            kept.append(text[start : tag.start()])
            start, thinking = tag.end(), True
    before = "\n".join(kept)
    return before + (_after_open_thoughts(before, text[start:]) if thinking else "\n" + text[start:])


def _after_open_thoughts(before: str, rest: str) -> str:
    """With no closing tag, an answer shows by its `Idea:` line, or by code that the reply ends on."""
    if "```" in before or "REPLACE" in before:
        return ""
    if ideas := [stated.start() for stated in IDEA.finditer(rest)]:
        return "\n" + rest[ideas[-1] :]
    if rest.rstrip().endswith(("```", "> REPLACE")):
        return "\n" + rest
    raise NoProgram("The reply ends inside its <think> text, before any answer. Think less, then answer.")


def _scan(lines: Iterator[str], parts: Parts) -> None:
    for line in lines:
        if SEARCH.match(line):
            parts.edits.append(_edit(lines)[0])
        elif opening := OPENING.match(line):
            parts.prose.append(line[: opening.start("bar")])
            _fence(opening, lines, parts)
        else:
            parts.prose.append(_checked(line))


def _fence(opening: re.Match[str], lines: Iterator[str], parts: Parts) -> None:
    bar, indent = opening["bar"], len(opening.string) - len(opening.string.lstrip())
    code: list[str] = []
    edits, nested = len(parts.edits), 0
    for line in lines:
        text = line.strip()
        if SEARCH.match(line):
            edit, closes = _edit(lines)
            parts.edits.append(edit)
            if closes:
                break
        elif text.startswith(bar) and line.index(bar) < indent + 4:
            labelled = text.lstrip(bar[0]).isalnum()  # An example inside a docstring.
            if not labelled and not nested:
                break
            nested += 1 if labelled else -1
            code.append(line)
        elif text.endswith(bar) and text.count(bar) == 1 and text != bar and not text.startswith(("#", "//")):
            code.append(line.rstrip().removesuffix(bar))
            break
        else:
            code.append(_checked(line))
    else:
        raise NoProgram("A code fence is never closed, so the reply may be cut short. Send all of it.")
    if len(parts.edits) == edits:
        parts.fences.append(Fence(opening["label"].lower(), "\n".join(code)))


def _edit(lines: Iterator[str]) -> tuple[Edit, bool]:
    """The edit, and whether its last line also closes a fence."""
    body: list[str] = []
    for line in lines:
        if SEARCH.match(line):
            break
        if end := REPLACE.match(line):
            return _split_edit(body), bool(end[1])
        body.append(line)
    raise NoProgram(f"An edit has no >>>>>>> REPLACE line, so none was applied. {FORMS}")


def _split_edit(body: list[str]) -> Edit:
    dividers = [i for i, line in enumerate(body) if DIVIDER.match(line)]
    dividers = [i for i in dividers if body[i].strip() == "======="] or dividers
    if len(dividers) == 2 and dividers[1] == len(body) - 1:  # A common slip.
        body = body[: dividers.pop()]
    if len(dividers) != 1:
        raise NoProgram(
            f"An edit has {len(dividers)} ======= lines and needs one, so none was applied. {FORMS}"
        )
    return Edit(_unfenced(body[: dividers[0]]), _unfenced(body[dividers[0] + 1 :]))


def _unfenced(lines: list[str]) -> list[str]:
    is_fenced = len(lines) > 1 and lines[0].startswith("```") and lines[-1].strip() == "```"
    return lines[1:-1] if is_fenced else lines


def _checked(line: str) -> str:
    """Refuses an edit marker outside a complete edit, since ignoring it would apply only some edits."""
    if STRAY_MARKER.match(line) or REPLACE.match(line) or re.match(r"[^<]*+<{7} SEARCH(?!.*REPLACE)", line):
        raise NoProgram(
            f"The line `{line.strip()[:80]}` is not part of a whole edit, so none was applied. {FORMS}"
        )
    return line
