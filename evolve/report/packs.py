"""The data behind the candidates' pages, packed so that a long run still makes a small file.

A pack is gzipped JSON, a record to a line. Text that candidates share is sent once, under `new`, and from
then on by its number. Candidates go in best first, so where a limit is reached, the least notable lose out.
"""

import base64
import functools
import json
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence

from markupsafe import Markup

from ..evaluator.protocol import Json, UsageError
from ..programs import features
from ..search.archive import Archive
from ..storage.records import Candidate, Ticket
from . import diffs, evidence, highlight
from .history import History

PROGRAM_BYTES, CONVERSATION_BYTES = 5_000_000, 4_000_000  # Packed. Base64 adds a third.
COLOURED_LINES = 4_000  # Distinct ones, in about a second. Later ones stay plain.
COLOURING_SECONDS = 2.0  # Pygments takes a hundred times as long over some lines as over others.
LONG_PROGRAM = 5_000  # Lines. A longer program is searched for techniques whole, which is then quicker.
ANY_TECHNIQUE = re.compile("|".join(features.PATTERNS.values()))  # Rules out most lines quickly.


def pack(records: Iterable[object], limit: float = float("inf")) -> Markup:
    packer, packed = zlib.compressobj(1, wbits=31), bytearray()
    for record in records:
        packed += packer.compress(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        if len(packed) > limit:
            break
    return Markup(base64.b64encode(packed + packer.flush()).decode())


class Lines:
    """Each distinct line of the run's programs, coloured and searched for techniques once.

    The text is exact, so that the page can give the file back. The page spells out control characters.
    """

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, str], int] = {}
        self.colouring_seconds = 0.0
        self.searched: set[int] = set()
        self.techniques: dict[int, list[str]] = {}
        self.new: list[list[highlight.Span]] = []

    def number(self, source: str) -> list[int]:
        source, known = source.removesuffix("\n"), self.numbers
        keys = zip(source.split("\n"), highlight.languages(source), strict=True)
        return [known[key] if key in known else self._add(*key) for key in keys]

    def _add(self, line: str, language: str) -> int:
        number = self.numbers[line, language] = len(self.numbers)
        if number < COLOURED_LINES and self.colouring_seconds < COLOURING_SECONDS:
            started = time.thread_time()
            self.new.append(highlight.spans(line, language))
            self.colouring_seconds += time.thread_time() - started
        else:
            self.new.append([("", line)])
        return number

    def techniques_in(self, source: str, program: list[int]) -> dict[str, int]:
        """Each with the first line that shows it. `program` is what `number` made of `source`."""
        if len(program) > LONG_PROGRAM:
            return {technique.name: technique.line for technique in features.techniques(source)}
        if not self.searched.issuperset(program):
            for number, text in zip(program, source.split("\n"), strict=False):
                if number not in self.searched and ANY_TECHNIQUE.search(text[: highlight.LONGEST]):
                    self.techniques[number] = [technique.name for technique in features.techniques(text)]
                self.searched.add(number)
        found: dict[str, int] = {}
        for line, number in enumerate(program, 1):
            if number in self.techniques:
                for name in self.techniques[number]:
                    found.setdefault(name, line)
        return found


def programs(run: History, candidates: Sequence[Candidate]) -> Iterator[Json]:
    lines = Lines()

    @functools.cache
    def read(id: str) -> tuple[list[int], Json]:
        text = run.archive.source(run.by_id[id])
        numbers = lines.number(text)
        return numbers, {
            "techniques": lines.techniques_in(text, numbers),
            "endsInNewline": text.endswith("\n"),
        }

    for candidate in candidates:
        record: Json = {
            "id": candidate.id,
            "digest": candidate.digest,
            "note": candidate.note,
            "reason": candidate.reason,
            "knobs": {name: repr(value) for name, value in candidate.knobs.items()},
            "tables": evidence.tables(run.evaluations_of[candidate.id], run.archive.gpu),
        }
        if candidate.digest:
            try:
                source, facts = read(candidate.id)
                record |= {"source": source, **facts}
                if len(run.best_lineage) > 2 and candidate.id == run.best_lineage[-1].id:
                    record["seedDiff"] = diffs.hunks(read(run.best_lineage[0].id)[0], source)
                if candidate.parent:
                    record["diff"] = diffs.hunks(read(candidate.parent)[0], source)
            except UsageError:
                record["damaged"] = True
        record["new"], lines.new = lines.new, []
        yield record


def conversations(archive: Archive, candidates: Sequence[Candidate]) -> Iterator[Json]:
    """Prompts repeat the task and whole programs, so each paragraph is sent once."""
    numbers: dict[str, int] = {}
    for candidate in candidates:
        if not (candidate.ticket and (ticket := archive.store.by_id(Ticket, candidate.ticket))):
            continue
        prompt, reply = ticket.prompt.split("\n\n"), (ticket.reply or "").split("\n\n")
        new = [paragraph for paragraph in dict.fromkeys(prompt + reply) if paragraph not in numbers]
        numbers.update(zip(new, range(len(numbers), len(numbers) + len(new)), strict=True))
        yield {
            "id": candidate.id,
            "new": new,
            "prompt": [numbers[paragraph] for paragraph in prompt],
            "reply": [numbers[paragraph] for paragraph in reply],
        }
