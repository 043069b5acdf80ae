"""Everything that a run has proposed, and what came of it: the queue, the lineage and the leader."""

import contextlib
import json
import logging
import zlib
from dataclasses import replace

from ..evaluator import formats, rules
from ..evaluator.judge import stats
from ..evaluator.protocol import Brief, Machine, Mode, Problem, Result, UsageError
from ..programs import program
from ..programs.replies import clean
from ..storage import other_baselines, stored, structures
from ..storage.candidates import CandidateQueries
from ..storage.records import FAILURES, NEW_IDEAS, Candidate, Evaluation, Origin, Ticket
from ..storage.store import Store, write_whole
from .population import Population, grid_size

REPAIRS = 2
log = logging.getLogger("evolve")


def brief_of(problem: Problem, gpu: str) -> Brief:
    """For a task that no judge has described yet."""
    import torch

    return formats.brief(problem, torch.device("cpu" if gpu == "cpu" else "cuda"))


class Archive(CandidateQueries):
    def __init__(self, store: Store) -> None:
        self.store = store
        self.population = Population(store, self.result)

    @property
    def brief(self) -> Brief:
        kept = self.store.get("brief")
        return stored.Brief.load(kept, Brief) if kept else brief_of(self.problem, self.gpu)

    @property
    def problem(self) -> Problem:
        kept = self.store.get("problem")
        return stored.Problem.load(kept, Problem) if kept else Problem(self.store.get("settings")["task"])

    @property
    def gpu(self) -> str:
        return str(self.store.get("gpu"))

    @property
    def machine(self) -> Machine | None:
        """The GPU on which leaders are confirmed."""
        return self.calibration(self.store.get("machine"))

    def describe(self, task: Problem | Brief) -> None:
        """Store a user's task, or a task's description."""
        key, form = ("problem", stored.Problem) if isinstance(task, Problem) else ("brief", stored.Brief)
        self.store.put(key, form.dump(task))

    def move_to(self, machine: Machine, brief: Brief) -> None:
        """Confirm leaders on this GPU from now on."""
        with self.store.transaction():
            self.store.put("machine", self._machine_number(machine))
            self.store.put("gpu", machine.gpu)
            self.describe(brief)

    def timed_on(self, candidate: Candidate) -> Machine | None:
        """The GPU that gave its `time_us`."""
        timing = self.latest(candidate, "screen", "confirm")
        return self.calibration(timing.machine) if timing else None

    def time_at_home(self, candidate: Candidate) -> float | None:
        """Its time on `machine`. One from another GPU is scaled by the two baselines."""
        home = self.machine
        return candidate.score * home.baseline_us if candidate.score and home and home.baseline_us else None

    def source(self, candidate: Candidate) -> str:
        if candidate.digest is None:
            raise UsageError(f"The reply behind {candidate.id} gave no program. Choose another candidate.")
        return self.store.read_program(candidate.digest)

    def lineage(self, candidate: Candidate) -> list[Candidate]:
        """From its seed down to itself."""
        line = [candidate]
        while parent := line[-1].parent:
            line.append(self.candidate(parent))
        return line[::-1]

    def result(self, candidate: Candidate) -> Result:
        """Its latest timing."""
        evaluation = self.latest(candidate, "screen", "confirm")
        return evaluation.result if evaluation else Result(candidate.status, candidate.reason)

    def reported(self, candidate: Candidate) -> Result:
        """Its latest timing as a user sees it: with its verdict, and the times of the other baselines."""
        timing = self.latest(candidate, "screen", "confirm")
        if not (timing and (baseline_us := timing.result.baseline_us)):
            return self.result(candidate)
        result, machine = timing.result, self.calibration(timing.machine)
        assert machine
        shares = other_baselines.load(self.store, timing.machine) or stored.OtherBaselines()
        seed = other_baselines.compiled_seed(self.store)
        seed_result = self._result_on(timing.machine, seed)
        compiled = shares.compiled or (seed_result.score if seed_result else None)
        if candidate == seed:
            compiled = result.score
        result = replace(
            result,
            verdict=stats.confirmed_speed(result, machine.gpu) if timing.mode == "confirm" else None,
            compiled_us=compiled and compiled * baseline_us,
            tf32_us=shares.tf32 and shares.tf32 * baseline_us,
            warnings=result.warnings + shares.warnings,
        )
        # A profile is of one case, and says nothing of a mean over several.
        if seed_result and seed_result.score and len(self.brief.timed) <= 1:
            more = other_baselines.kernel_time_warnings(result, seed_result)
            return replace(result, warnings=result.warnings + more)
        return result

    def compiled_seed_share(self, machine: int) -> float | None:
        """The time of the `torch.compile` seed as a share of the baseline's, if this machine timed it."""
        result = self._result_on(machine, other_baselines.compiled_seed(self.store))
        return result.score if result else None

    def _result_on(self, machine: int, candidate: Candidate | None) -> Result | None:
        """Its latest timing, if that is from this machine."""
        timing = self.latest(candidate, "screen", "confirm") if candidate else None
        return timing.result if timing and timing.machine == machine else None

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
            carried_on = None if ticket and ticket.operator in NEW_IDEAS else ticket or parent
            candidate = Candidate(
                number=number,
                id=self._id(number),
                parent=parent.id if parent else None,
                origin=origin,
                note=clean(note),
                idea=carried_on.idea if carried_on else number,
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
                log.log(level, f"{candidate.note if origin == 'seed' else candidate.id}, {warning}")
        return candidate

    def _id(self, number: int) -> str:
        """An odd multiplier gives each number its own id, spread so that a short prefix will do."""
        salt = zlib.crc32(str(self.store.get("made")).encode())
        return f"{(number * 0x9E3779B1 + salt) % (1 << 32):08x}"

    def _with_program(self, candidate: Candidate, source: str, parent: Candidate | None) -> Candidate:
        digest, fingerprint = self.store.write_program(source), program.fingerprint(source)
        candidate = replace(candidate, digest=digest, knobs_json=json.dumps(program.settings(source)))
        if twin := self._twin(fingerprint, digest):
            reason = f"the same program as {twin.id}"
            return replace(
                candidate, status="duplicate", reason=reason, repairs=0, finished=candidate.created
            )
        structure = parent.structure if parent and candidate.origin == "tuner" else program.structure(source)
        return replace(candidate, fingerprint=fingerprint, structure=structure)

    def record(
        self, candidate: Candidate, mode: Mode, result: Result, rival: Candidate | None = None
    ) -> bool:
        """Store a result, update the statuses, and return whether the candidate became the leader."""
        store, comparison = self.store, result.comparison
        with store.transaction():
            before = self.leader()
            machine = self._machine_number(result.machine) if result.machine else store.get("machine")
            if rival and comparison and comparison.verdict == "rival_failed":
                self._grade(rival, Result(comparison.rival_status, comparison.rival_reason), machine)
            has_failed = self.candidate(candidate.id).status in FAILURES  # Perhaps while this was running.
            confirmed = mode == "confirm" and result.status == "ok" and not has_failed
            promoted = confirmed and self._wins(result, rival)
            kept = json.dumps(stored.Result.dump(result))
            number, against = store.next_number(Evaluation), rival.id if rival else None
            store.save(
                Evaluation(
                    number, candidate.id, mode, against, machine, result.status, promoted, kept, store.now()
                )
            )
            if result.assembly:
                self._save_assembly(candidate, result.assembly)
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
        if not (rival and rival.id == leader.id and comparison):
            return False
        return comparison.verdict == "faster" or comparison.wins_tie

    def _grade(self, candidate: Candidate, result: Result, number: int) -> None:
        candidate, machine = self.candidate(candidate.id), self.calibration(number)
        assert candidate.structure and machine and machine.baseline_us
        baseline_us = machine.baseline_us
        if (now := result.machine and result.machine.baseline_us) and stats.load_differs(now, baseline_us):
            baseline_us = now  # This judge started under another load than the machine's first.
        repairs = 0 if result.status == "ok" else candidate.repairs
        if candidate.ticket and candidate.status == "ok" and result.status in ("wrong", "crashed"):
            repairs = 1  # It was fast enough to get a stricter check, so it is worth a fix.
        graded = replace(
            candidate,
            status=result.status,
            reason=result.reason,
            time_us=result.time_us,
            error_us=result.error_us,
            score=result.time_us / baseline_us if result.status == "ok" and result.time_us else None,
            repairs=repairs,
            finished=candidate.finished or self.store.now(),
        )
        self.store.save(graded)
        self.population.update(candidate.structure)

    def write_best(self) -> None:
        if leader := self.leader():
            text = rules.with_launcher(self.source(leader), self.brief.leaderboard)
            write_whole(self.store.folder / "best.py", text)
        else:
            (self.store.folder / "best.py").unlink(missing_ok=True)

    def prepare_search(self) -> None:
        """Queue each `infra_error` again, and clear up after earlier versions of evolve."""
        with self.store.transaction():
            if not self.store.get("knobs_parsed"):
                self._reread_knobs()
                self.store.put("knobs_parsed", True)
            self._requeue_infra_errors()
        for leftover in self.store.folder.glob("screening-*.json"):  # Their candidates are still queued.
            leftover.unlink(missing_ok=True)

    def _reread_knobs(self) -> None:
        """An older run found its knobs by a pattern, which missed some and took others from strings."""
        for first in structures.first_variants(self.store):
            with contextlib.suppress(UsageError):  # A lost program is reported when it is needed.
                if (knobs := program.knobs(self.source(first))).keys() == first.knobs.keys():
                    continue
                for variant in self.store.where(Candidate, "structure", first.structure):
                    settings = program.settings(self.source(variant))
                    self.store.save(replace(variant, knobs_json=json.dumps(settings)))
                if known := self.population.structure(first.structure):
                    self.store.save(replace(known, untried=max(0, grid_size(knobs) - known.tried)))
