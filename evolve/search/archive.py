"""Everything that a run has proposed, and what came of it: the queue, the lineage and the leader."""

from __future__ import annotations

import contextlib
import json
import logging
import zlib
from dataclasses import asdict, replace

from ..evaluator import formats
from ..evaluator.protocol import Brief, Machine, Mode, Problem, Result, UsageError
from ..programs import program
from ..storage.records import FAILURES, Candidate, Evaluation, Origin, Ticket
from ..storage.store import Store, write_whole
from .population import ISLANDS, Population, grid_size

REPAIRS = 2
log = logging.getLogger("evolve")


class Archive:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.population = Population(store)
        self._surveys: dict[int | None, Machine] = {}

    @property
    def brief(self) -> Brief:
        if kept := self.store.get("brief"):
            return Brief(**kept)
        import torch  # No judge has described the task yet.

        device = torch.device("cpu" if self.gpu == "cpu" else "cuda")
        return formats.brief(self.problem, device)

    @property
    def problem(self) -> Problem:
        kept = self.store.get("problem")
        return Problem(**kept) if kept else Problem(self.store.get("settings")["task"])

    @property
    def gpu(self) -> str:
        return str(self.store.get("gpu"))

    @property
    def machine(self) -> Machine | None:
        """The home card, where leaders are confirmed."""
        return self.calibration(self.store.get("machine"))

    def calibration(self, number: int | None) -> Machine | None:
        """A card as it was first surveyed: its scores share one baseline, whose noise then reorders none."""
        if number not in self._surveys and (
            survey := self.store.value("SELECT survey FROM machines WHERE number = ?", number)
        ):
            self._surveys[number] = Machine(**json.loads(survey))
        return self._surveys.get(number)

    def move_to(self, machine: Machine, brief: Brief) -> None:
        """Make this the home card."""
        with self.store.transaction():
            self.store.put("machine", self._enrol(machine))
            self.store.put("gpu", machine.gpu)
            self.store.put("brief", asdict(brief))

    def _enrol(self, machine: Machine) -> int:
        identity = json.dumps([machine.uuid, machine.name, machine.processors, machine.versions])
        if number := self.store.value("SELECT number FROM machines WHERE identity = ?", identity):
            return int(number)
        insert = "INSERT INTO machines (identity, survey) VALUES (?, ?)"
        number = self.store.execute(insert, identity, json.dumps(asdict(machine))).lastrowid
        self._surveys[number] = machine  # Or one whose transaction failed would keep this number.
        return number or 0

    def timed_on(self, candidate: Candidate) -> Machine | None:
        """The card that gave its `time_us`."""
        timing = self.latest(candidate, "screen", "confirm")
        return self.calibration(timing.machine) if timing else None

    def time_at_home(self, candidate: Candidate) -> float | None:
        """Its time, scaled by the two baselines if another card gave it. Only such times can be compared."""
        home = self.machine
        return candidate.score * home.baseline_us if candidate.score and home and home.baseline_us else None

    def candidate(self, prefix: str) -> Candidate:
        start = prefix.strip().lower()
        found = self.store.select(Candidate, "WHERE id >= ? AND id < ? LIMIT 6", start, start + "g")
        if start and len(found) == 1:
            return found[0]
        if start and found:
            raise UsageError(f"{prefix!r} starts several ids: {', '.join(c.id for c in found)}. Give more.")
        raise UsageError(f"{self.store.folder} has no candidate {prefix!r}. `evolve show` lists them.")

    def candidates(self, since: int = 0) -> list[Candidate]:
        """From the one with this number on, oldest first."""
        return self.store.select(Candidate, "WHERE number >= ? ORDER BY number", since)

    def source(self, candidate: Candidate) -> str:
        if candidate.digest is None:
            raise UsageError(f"The reply behind {candidate.id} gave no program. Choose another candidate.")
        return self.store.read_program(candidate.digest)

    def queue(self, limit: int = -1) -> list[Candidate]:
        return self.store.select(Candidate, "WHERE status = 'queued' ORDER BY score, number LIMIT ?", limit)

    def queued(self) -> int:
        return int(self.store.value("SELECT count(*) FROM candidates WHERE status = 'queued'"))

    def counts(self) -> dict[str, int]:
        """Of each status, the commonest first."""
        return dict(
            self.store.rows("SELECT status, count(*) FROM candidates GROUP BY status ORDER BY 2 DESC")
        )

    def leader(self) -> Candidate | None:
        """The confirmed winner."""
        promoted = self.store.value(
            "SELECT candidate FROM evaluations CROSS JOIN candidates ON id = candidate "
            "WHERE promoted AND candidates.status = 'ok' ORDER BY evaluations.number DESC LIMIT 1"
        )
        return self.candidate(promoted) if promoted else None

    def lineage(self, candidate: Candidate) -> list[Candidate]:
        """From its seed down to itself."""
        line = [candidate]
        while parent := line[-1].parent:
            line.append(self.candidate(parent))
        return line[::-1]

    def latest(self, candidate: Candidate, *modes: Mode) -> Evaluation | None:
        """Its last evaluation in one of these modes that the machine did not spoil."""
        clause = (
            f"WHERE candidate = ? AND mode IN ({', '.join('?' * len(modes))}) AND status != 'infra_error'"
        )
        return self.store.first(Evaluation, f"{clause} ORDER BY number DESC", candidate.id, *modes)

    def result(self, candidate: Candidate) -> Result:
        """Its latest timing."""
        evaluation = self.latest(candidate, "screen", "confirm")
        return evaluation.result if evaluation else Result(candidate.status, candidate.reason)

    def add(
        self,
        source: str | None,
        origin: Origin,
        note: str,
        parent: Candidate | None = None,
        ticket: Ticket | None = None,
        refusal: str | None = None,
    ) -> Candidate:
        """Queue a program, unless the run has it already. With no program, record the `refusal`."""
        with self.store.transaction():
            number, now = self.store.next_number(Candidate), self.store.now()
            home = ticket or parent
            candidate = Candidate(
                number=number,
                id=self._id(number),
                parent=parent.id if parent else None,
                origin=origin,
                note=note,
                island=home.island if home else (number - 1) % ISLANDS,
                ticket=ticket.id if ticket else None,
                repairs=ticket.repairs if ticket else REPAIRS * (origin == "seed"),
                created=now,
            )
            if source is None:
                return self.store.save(
                    replace(candidate, status="compile_error", reason=refusal, finished=now)
                )
            candidate = self.store.save(self._with_program(candidate, source, parent))
            if candidate.structure:
                self.population.count(candidate.structure)
        if origin != "tuner":  # Its programs have their parents' faults.
            level = logging.DEBUG if origin == "llm" else logging.WARNING  # A model is told in its prompt.
            for warning in program.knob_warnings(source):
                log.log(level, f"{note if origin == 'seed' else candidate.id}, {warning}")
        return candidate

    def _id(self, number: int) -> str:
        """An odd multiplier gives each number its own id, spread so that a short prefix will do."""
        salt = zlib.crc32(str(self.store.get("made")).encode())
        return f"{(number * 0x9E3779B1 + salt) % (1 << 32):08x}"

    def _with_program(self, candidate: Candidate, source: str, parent: Candidate | None) -> Candidate:
        digest, fingerprint = self.store.write_program(source), program.fingerprint(source)
        candidate = replace(candidate, digest=digest, knobs_json=json.dumps(program.settings(source)))
        # A comment can break the leaderboard's rules, and so a change of comment can mend a rejected program.
        same = "WHERE fingerprint = ? AND (status != 'rejected' OR digest = ?)"
        if twin := self.store.first(Candidate, same, fingerprint, digest):
            reason = f"the same program as {twin.id}"
            return replace(
                candidate, status="duplicate", reason=reason, repairs=0, finished=candidate.created
            )
        structure = parent.structure if parent and candidate.origin == "tuner" else program.structure(source)
        return replace(candidate, fingerprint=fingerprint, structure=structure)

    def record(
        self, candidate: Candidate, mode: Mode, result: Result, rival: Candidate | None = None
    ) -> bool:
        """Keep a result, and draw its consequences. True if it made the candidate the leader."""
        store, comparison = self.store, result.comparison
        with store.transaction():
            before = self.leader()
            machine = self._enrol(result.machine) if result.machine else store.get("machine")
            if rival and comparison and comparison.verdict == "rival_failed":
                self._grade(rival, Result(comparison.rival_status, comparison.rival_reason), machine)
            confirmed = mode == "confirm" and result.status == "ok"
            promoted = confirmed and self._wins(result, rival)
            kept = json.dumps(asdict(replace(result, assembly=[], machine=None)))
            number, against = store.next_number(Evaluation), rival.id if rival else None
            store.save(
                Evaluation(
                    number, candidate.id, mode, against, machine, result.status, promoted, kept, store.now()
                )
            )
            if result.assembly:
                modules = json.dumps(result.assembly)
                store.execute("INSERT OR REPLACE INTO assemblies VALUES (?, ?)", candidate.id, modules)
            if mode == "screen" or confirmed or result.status in FAILURES:
                self._grade(candidate, result, machine)
            after = self.leader()
            if (before and before.id) != (after and after.id):
                self.write_best()
        return promoted

    def _wins(self, result: Result, rival: Candidate | None) -> bool:
        leader, comparison = self.leader(), result.comparison
        if leader is None:  # Beside a rival, a loser's confirmation is cut short.
            return comparison is None or comparison.verdict in ("faster", "rival_failed")
        return bool(rival and rival.id == leader.id and comparison and comparison.verdict == "faster")

    def _grade(self, candidate: Candidate, result: Result, number: int) -> None:
        candidate, machine = self.candidate(candidate.id), self.calibration(number)
        assert candidate.structure and machine and machine.baseline_us
        graded = replace(
            candidate,
            status=result.status,
            reason=result.reason,
            time_us=result.time_us,
            error_us=result.error_us,
            score=result.time_us and result.time_us / machine.baseline_us,
            repairs=0 if result.status == "ok" else candidate.repairs,
            finished=candidate.finished or self.store.now(),
        )
        self.store.save(graded)
        self.population.update(candidate.structure, self.result)

    def write_best(self) -> None:
        if leader := self.leader():
            write_whole(self.store.folder / "best.py", self.source(leader))
        else:
            (self.store.folder / "best.py").unlink(missing_ok=True)

    def prepare_search(self) -> None:
        """Before a search: what the machine spoiled gets another try, and stored knobs are made current."""
        with self.store.transaction():
            if not self.store.get("knobs_parsed"):
                self._reread_knobs()
                self.store.put("knobs_parsed", True)
            self.store.execute(
                "UPDATE candidates SET status = 'queued', reason = NULL, finished = NULL "
                "WHERE status = 'infra_error'"
            )

    def _reread_knobs(self) -> None:
        """An older run found its knobs by a pattern, which missed some and took others from strings."""
        tunable = "SELECT min(number) FROM candidates WHERE status IN ('ok', 'queued', 'infra_error')"
        for first in self.store.select(Candidate, f"WHERE number IN ({tunable} GROUP BY structure)"):
            with contextlib.suppress(UsageError):  # A lost program is reported when it is needed.
                if (knobs := program.knobs(self.source(first))).keys() == first.knobs.keys():
                    continue
                for variant in self.store.select(Candidate, "WHERE structure = ?", first.structure):
                    settings = program.settings(self.source(variant))
                    self.store.save(replace(variant, knobs_json=json.dumps(settings)))
                untried = "UPDATE structures SET untried = max(0, ? - tried) WHERE id = ?"
                self.store.execute(untried, grid_size(knobs), first.structure)
