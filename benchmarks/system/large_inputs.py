"""How long the largest seeds and replies take to read, whatever they hold. Needs no GPU.

A seed goes through `Run.create` and `ask`, and a reply through `tell` and the next `ask`. Each is timed in
CPU seconds, with nothing cached. The exit status is 1 if any takes 2 s or more.

    python -m benchmarks.system.large_inputs [--only WORD]
"""

from __future__ import annotations

import itertools
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from evolve import Run
from evolve.programs import features, program

from ..helpers import cli

LIMIT_SECONDS = 2.0
SIZE = program.MAX_BYTES - 300  # Leaves room for the entry point, and for a fence or an edit's markers.
TOKENS = program.MAX_TOKENS - 200  # The most that is still parsed.
START, END = "# EVOLVE-BLOCK-START\n", "# EVOLVE-BLOCK-END\n"
ENTRY = "K = 1  # knob: 1, 2\ndef custom_kernel(data):\n    return data[0].sum()\n"
SMALL = START + ENTRY + END


def flood(unit: str, before: str = "", after: str = "", size: int = SIZE) -> str:
    room = size - len((before + after).encode()) - 1
    return before + unit * (room // len(unit.encode())) + after + "\n"


def padded(code: str) -> str:
    """Filled up with a string, of the lines over which the search for techniques is slowest."""
    return flood("a b " * 120 + "\n", code + '\n"""', '"""')


def edit(search: str, replace: str) -> str:
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE\n"


def fence(code: str) -> str:
    return f"```python\n{code}```\n"


def contents() -> Iterator[tuple[str, str]]:
    """Each is tried as a seed, as a reply, and as the program in a reply."""
    python = ["\n", "a\n", "#\n", "a", "a,", "(", "-", "1", "'\\", "\\\n", "µ", "X = 1  # knob: 1, 2\n"]
    markup = ["`", "```\n", ".~~~", "<think>", "</think>", "a. ", "import a\n", START + END]
    for unit in python + markup:
        yield f"{unit!r} repeated", flood(unit, after="`" * (unit == ".~~~"))
    for unit in ("+=", "+= a ", "__reduce_", "a b "):
        yield f"long lines of {unit!r}", flood(unit * (490 // len(unit)) + "\n")
    yield "spaces in an assignment", flood(" ", "X =", "1")
    yield "spaces in a knob", flood(" ", "X =", "1  # knob: 1, 2")
    yield "spaces before a stray sign", flood(" ", "X =", "$")
    yield "endless choices", flood("1, ", "X = 1  # knob: ")
    yield "huge integer", flood("f", "X = 0x", "  # knob: 1, 2")
    yield "huge powers", padded("X = 9**9**9**9  # knob: 1 << 9**99, 9**9**9")
    yield "most knobs and choices", padded("".join(f"X{i} = 1  # knob: {'1 ' * 495}\n" for i in range(200)))
    yield "knobs in a string", flood("// knob: 1, 2, 4, 8, 16\n", '"""', '"""')
    yield "escapes in a string", flood("\\n", '"', '"')
    yield "fields in an f-string", flood("{a}", 'f"', '"')
    yield "densest f-string parsed", padded('f"{' + "a," * (TOKENS // 2 - 20) + '}"')
    yield "most fields parsed", padded('f"' + "{a}" * (TOKENS // 8) + '"')
    yield "most statements parsed", padded("a\n" * (TOKENS // 2))
    yield "most operators parsed", padded(("-" * 98 + "a\n") * (TOKENS // 100))
    yield "most brackets parsed", padded(("[" * 50 + "]" * 50 + "\n") * (TOKENS // 101))
    yield "late syntax error", padded("a," * (TOKENS // 2) + "a a")
    yield "long sum", padded("a+" * (TOKENS // 2) + "a")
    for opening, closing in ("()", "[]", "{}", ("f(a=", ")"), ("(lambda: ", ")"), ("[a for a in ", "]")):
        yield f"syntax error deep in {opening!r}", padded(opening * 90 + "a a" + closing * 90)
    yield "string deep in a tree", flood("\x01", "-" * 400 + '"', '"')


def pairs() -> Iterator[tuple[str, str, str]]:
    """A name, a seed, and a reply to it."""
    for name, text in contents():
        yield f"{name}, in a seed", START + ENTRY + text + END, edit("K = 1", "K = 2")
        yield f"{name}, as a reply", SMALL, text
        yield f"{name}, in a fence", SMALL, fence(ENTRY + text)
    lines = "".join(f"v{i} = {i:010}.0\n" for i in range(program.MAX_LINES - 10))[: SIZE - 20] + "\n"
    wordy = flood(" ".join(map("".join, itertools.product("abcdefgh", repeat=2))) + "\n")
    there_and_back = edit("K = 1", "K = 2") + edit("K = 2", "K = 1")
    yield "most edits of many lines", SMALL + "a\n" * 1800, there_and_back * 100
    yield "most edits of the most lines", SMALL + lines, edit("K = 1", "K = 2") * 3
    yield "most edits of one line", SMALL + flood("K = 11"), there_and_back * 2
    yield "part of a line, nearly everywhere", ENTRY + flood("a ", after="b"), edit("a " * 490 + "b", "c")
    yield (
        "a SEARCH that matches everywhere",
        ENTRY + flood("a" * 99 + "\n"),
        edit(("a" * 99 + "\n") * 9000, "b"),
    )
    yield "a SEARCH that matches nothing", ENTRY + wordy, edit(wordy[: SIZE // 2] + "x", "b")
    yield "a shift to a huge margin", ENTRY + flood(" ", after="a"), edit("a", "b\n" * 19_000)
    yield "a block with a huge margin", START + flood(" ", after="a") + END, fence("b\n" * 19_000)
    yield "a rewrite in a huge frame", lines + SMALL, fence(lines[:380_000] + "\n" + ENTRY)
    yield "most blocks", (START + END + "a\n") * 100, fence(flood("b" * 110 + "\n", "a\n" * 100))
    yield "most fences", ENTRY + flood("a"), "".join(fence(f"{'a' * 3}{i}a\n") for i in range(200))


def seconds(seed: str, reply: str) -> tuple[float, float, str]:
    """For the seed, for the reply, and what became of the reply."""
    program._reading.cache_clear()
    features._techniques.cache_clear()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "seed.py")).write_text(seed, encoding="utf-8")
        started = time.process_time()
        run = Run.create(folder, queue_only=True, task="vectorsum", gpu="cpu", seed_file=[str(path)])
        ticket, asked = run.ask(), time.process_time()
        program._reading.cache_clear()  # `evolve tell` is a new process.
        features._techniques.cache_clear()
        child = run.tell(ticket.id, reply, evaluate=False)
        run.ask()
        if child.digest:  # The next prompt need not be about the child, but a later one will be.
            features.techniques(run.source(child.id))
        return asked - started, time.process_time() - asked, child.status if child.digest else "refused"


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--only", default="", metavar="WORD", help="the cases whose names hold this")
    given = parser.parse_args()
    logging.getLogger("evolve").setLevel(logging.ERROR)
    seconds(SMALL, "")  # The first run imports torch.
    table, times = cli.Tables("CPU", given.json), []
    table.table("CPU seconds to read", "Case", "Seed", "Reply", "The reply is")
    for name, seed, reply in pairs():
        if given.only in name:
            for_seed, for_reply, outcome = seconds(seed, reply)
            table.row(name, for_seed, for_reply, outcome)
            times.append((max(for_seed, for_reply), name))
    if not times:
        parser.error(f"no case has {given.only!r} in its name")
    slowest, name = max(times)
    table.note(f"The slowest of {len(times)} cases takes {slowest:.2f} s: {name}.")
    sys.exit(int(slowest >= LIMIT_SECONDS))


if __name__ == "__main__":
    cli.run(main)
