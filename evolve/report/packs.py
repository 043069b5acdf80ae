"""The data behind the candidates' pages, packed so that a long run still makes a small file.

A pack is gzipped JSON, a record to a line. Text that candidates share is sent once, under `new`, and from
then on by its number. Candidates go in best first, so where a limit is reached, the least notable lose out.
"""

from __future__ import annotations

import base64
import difflib
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from markupsafe import Markup

from .. import features
from ..archive import Archive
from ..evaluator.protocol import Json, UsageError
from ..records import Candidate, Evaluation
from ..text import plain
from . import evidence, highlight

PROGRAM_BYTES, CONVERSATION_BYTES = 5_000_000, 4_000_000  # Packed. Base64 adds a third.
COLOURED_LINES = 4_000  # Distinct ones, in about a second. Later ones stay plain.
CONTEXT = 3
ANY_TECHNIQUE = re.compile("|".join(features.PATTERNS.values()))  # A quick first sieve.


def pack(records: Iterable[object], limit: float = float("inf")) -> Markup:
    packer, packed = zlib.compressobj(1, wbits=31), bytearray()
    for record in records:
        packed += packer.compress(json.dumps(record, separators=(",", ":")).encode() + b"\n")
        if len(packed) > limit:
            break
    return Markup(base64.b64encode(packed + packer.flush()).decode())


class Lines:
    """Each distinct line of the run's programs, coloured and searched for techniques once."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.numbers: dict[tuple[str, str], int] = {}
        self.programs: dict[str | None, list[int]] = {}
        self.techniques: dict[int, list[str]] = {}
        self.new: list[list[highlight.Span]] = []

    def of(self, candidate: Candidate) -> list[int]:
        if candidate.digest not in self.programs:
            source = self.archive.source(candidate).removesuffix("\n")
            keys = zip(source.split("\n"), highlight.languages(source), strict=True)
            known = self.numbers
            self.programs[candidate.digest] = [
                known[key] if key in known else self._add(*key) for key in keys
            ]
        return self.programs[candidate.digest]

    def _add(self, line: str, language: str) -> int:
        number = self.numbers[line, language] = len(self.numbers)
        text = plain(line)
        self.new.append(highlight.spans(text, language) if number < COLOURED_LINES else [("", text)])
        if ANY_TECHNIQUE.search(line[: highlight.LONGEST]) and (found := features.techniques(line)):
            self.techniques[number] = [technique.name for technique in found]
        return number

    def techniques_in(self, program: list[int]) -> dict[str, int]:
        found: dict[str, int] = {}
        for line, number in enumerate(program, 1):
            if number in self.techniques:
                for name in self.techniques[number]:
                    found.setdefault(name, line)
        return found


def programs(
    archive: Archive, candidates: Sequence[Candidate], evaluations: Mapping[str, list[Evaluation]]
) -> Iterator[Json]:
    lines, by_id = Lines(archive), {candidate.id: candidate for candidate in candidates}
    for candidate in candidates:
        record: Json = {
            "id": candidate.id,
            "digest": candidate.digest,
            "note": candidate.note,
            "reason": candidate.reason,
            "knobs": {name: repr(value) for name, value in candidate.knobs.items()},
            "tables": evidence.tables(evaluations.get(candidate.id, [])),
        }
        if candidate.digest:
            try:
                record["source"] = source = lines.of(candidate)
                record["techniques"] = lines.techniques_in(source)
                if candidate.parent:
                    record["diff"] = hunks(lines.of(by_id[candidate.parent]), source)
            except UsageError:
                record["damaged"] = True
        record["new"], lines.new = lines.new, []
        yield record


def hunks(old: list[int], new: list[int]) -> list[list[tuple[int, int, int]]]:
    """Each row is its line in the old program and in the new, 0 where it is not there, and its text."""
    # difflib takes long over what is the same, so it gets only the middle.
    start = max(0, _shared(old, new) - CONTEXT)
    end = max(0, _shared(old[start:][::-1], new[start:][::-1]) - 2 * CONTEXT)
    a, b = old[start : len(old) - end], new[start : len(new) - end]
    found = []
    for group in difflib.SequenceMatcher(None, a, b).get_grouped_opcodes(CONTEXT):
        rows: list[tuple[int, int, int]] = []
        for tag, a1, a2, b1, b2 in group:
            if tag == "equal":
                rows += [(start + i + 1, start + i - a1 + b1 + 1, a[i]) for i in range(a1, a2)]
            else:
                rows += [(start + i + 1, 0, a[i]) for i in range(a1, a2)]
                rows += [(0, start + i + 1, b[i]) for i in range(b1, b2)]
        found.append(rows)
    return found


def _shared(old: list[int], new: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def conversations(archive: Archive, candidates: Sequence[Candidate]) -> Iterator[Json]:
    """Prompts repeat the task and whole programs, so each paragraph is sent once."""
    numbers: dict[str, int] = {}
    for candidate in candidates:
        if candidate.ticket is None:
            continue
        (texts,) = archive.store.rows("SELECT prompt, reply FROM tickets WHERE id = ?", candidate.ticket)
        prompt, reply = ((text or "").split("\n\n") for text in texts)
        new = [paragraph for paragraph in dict.fromkeys(prompt + reply) if paragraph not in numbers]
        numbers.update(zip(new, range(len(numbers), len(numbers) + len(new)), strict=True))
        yield {
            "id": candidate.id,
            "new": new,
            "prompt": [numbers[paragraph] for paragraph in prompt],
            "reply": [numbers[paragraph] for paragraph in reply],
        }
