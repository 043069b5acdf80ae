"""What `--json` prints. These fields are part of the command contract: add to them, but change none."""

from dataclasses import asdict

from ..evaluator.protocol import Json, Result
from ..search.archive import Archive
from ..storage import reading
from ..storage.records import Candidate, Evaluation


def candidate_json(archive: Archive, candidate: Candidate) -> Json:
    return {
        "id": candidate.id,
        "parent": candidate.parent,
        "origin": candidate.origin,
        "status": candidate.status,
        "reason": candidate.reason,
        "time_us": candidate.time_us,
        "error_us": candidate.error_us,
        "score": candidate.score,
        "path": str(archive.store.path(candidate.digest)) if candidate.digest else None,
        "note": candidate.note,
        "knobs": candidate.knobs,
        "ticket": candidate.ticket,
        "created": candidate.created,
        "finished": candidate.finished,
    }


def run_json(archive: Archive, candidates: list[Candidate]) -> Json:
    leader, machine = archive.leader(), archive.machine
    result = (
        archive.reported(leader)
        if leader
        else Result("queued", baseline_us=machine.baseline_us if machine else None)
    )
    return {
        "name": archive.store.folder.resolve().name,
        "task": archive.problem.name,
        "gpu": archive.gpu,
        "baseline_us": result.baseline_us,
        "compiled_us": result.compiled_us,
        "tf32_us": result.tf32_us,
        "verdict": result.verdict,
        "cases": [asdict(case) for case in result.cases],
        "peak_bytes": result.peak_bytes,
        "baseline_peak_bytes": result.baseline_peak_bytes,
        "best": candidate_json(archive, leader) if leader else None,
        "candidates": [candidate_json(archive, candidate) for candidate in candidates],
        "confirmations": [_confirmation(each) for each in reading.confirmations(archive.store)],
    }


def _confirmation(evaluation: Evaluation) -> Json:
    result = evaluation.result
    return {
        "id": evaluation.candidate,
        "rival": evaluation.rival,
        "verdict": result.comparison.verdict if result.comparison else None,
        "promoted": bool(evaluation.promoted),
        "seconds": result.seconds,
    }
