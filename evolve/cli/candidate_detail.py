"""One candidate in the terminal: all that is known of it, and how it differs from another."""

from dataclasses import asdict

from ..evaluator.protocol import UsageError
from ..programs import features
from ..report import diffs, evidence
from ..report.standings import Standings, change, dollars
from ..search.archive import Archive
from ..storage import reading
from ..storage.records import Candidate, Ticket
from ..support.text import microseconds
from . import layout, terminal
from .documents import candidate_json

MEANINGS = {
    "best": "the confirmed best",
    "confirmed": "confirmed on fresh inputs",
    "screened": "only screened, not confirmed",
}


def show(archive: Archive, id: str) -> None:
    with reading.snapshot(archive.store):
        standings, candidate = Standings(archive), archive.candidate(id)
        ticket = archive.store.by_id(Ticket, candidate.ticket)
        heading, lineage = _heading(standings, candidate, ticket), _lineage(standings, candidate)
        evaluations = reading.evaluations_of(archive.store, candidate)
    source = archive.source(candidate) if candidate.digest else ""
    terminal.say(heading)
    layout.section("Why it is not ranked", candidate.reason or "")
    layout.section("Lineage", lineage)
    for table in evidence.tables(evaluations, archive.gpu):
        layout.section(table.title, layout.table([table.columns, *table.rows], table.numeric, cut=False))
    techniques = [[found.name, f"line {found.line}"] for found in features.techniques(source)]
    layout.section("Techniques", layout.table(techniques))
    if ticket:
        layout.section(f"Prompt ({ticket.id}, {ticket.operator})", ticket.prompt)
        layout.section("Reply", ticket.reply or "")
    if candidate.digest:
        terminal.say(f"\nSource ({archive.store.path(candidate.digest)})")
        layout.code(source, "python", numbered=True)


def as_json(archive: Archive, id: str) -> None:
    with reading.snapshot(archive.store):
        standings, candidate = Standings(archive), archive.candidate(id)
        ticket = archive.store.by_id(Ticket, candidate.ticket)
        document = candidate_json(archive, candidate) | {
            "rank": standings.ranks.get(candidate.id),
            "standing": standings.standing(candidate),
            "lineage": [step.id for step in archive.lineage(candidate)],
            "evaluations": [
                {"mode": each.mode, "rival": each.rival, "promoted": bool(each.promoted)}
                | asdict(each.result)
                for each in reading.evaluations_of(archive.store, candidate)
            ],
            "prompt": ticket and ticket.prompt,
            "reply": ticket and ticket.reply,
        }
    terminal.say_json(document | {"source": archive.source(candidate) if candidate.digest else None})


def diff(archive: Archive, after: Candidate, against: str | None) -> None:
    standings = Standings(archive)
    if (other := after.parent if against is None else against) is None:
        raise UsageError(f"{after.id} is a seed, so it has no parent. Choose another with --against.")
    before = archive.candidate(other)
    old, new = (archive.source(side).removesuffix("\n").split("\n") for side in (before, after))
    labels = [f"{side.id}\t{_time(standings, side)}" for side in (before, after)]
    if (share := change(before, after)) is not None:
        labels[1] += f", {share:+.2%}"
    if lines := list(diffs.unified(old, new)):
        layout.code("\n".join([f"--- {labels[0]}", f"+++ {labels[1]}", *lines]), "diff")
    else:
        terminal.remark(f"{after.id} and {before.id} are the same program.")


def _time(standings: Standings, candidate: Candidate) -> str:
    gpu, standing = standings.gpu_of(candidate), standings.standing(candidate)
    if gpu is None:
        return standing
    time = microseconds(candidate.time_us, candidate.error_us)
    return f"{time} on the {gpu} ({MEANINGS.get(standing, standing)})"


def _heading(standings: Standings, candidate: Candidate, ticket: Ticket | None) -> str:
    rows = [["id", candidate.id], ["time" if candidate.time_us else "status", _time(standings, candidate)]]
    if rank := standings.ranks.get(candidate.id):
        behind = standings.behind_best(candidate)
        against = f", {behind:+.2%} against the best" if behind else ""
        rows.append(["rank", f"{rank:,} of {len(standings.ranks):,}{against}"])
    rows.append(["origin", candidate.origin + (_request(ticket) if ticket else "")])
    rows.append(["note", candidate.note])
    rows.append(["knobs", ", ".join(f"{name} = {value!r}" for name, value in candidate.knobs.items())])
    rows.append(["digest", candidate.digest or ""])
    return layout.table([row for row in rows if row[1]], cut=False)


def _request(ticket: Ticket) -> str:
    tokens = ticket.input_tokens + ticket.output_tokens
    usage = [tokens and f"{tokens:,} tokens", ticket.cost and dollars(ticket.cost)]
    return f" ({', '.join(str(fact) for fact in (ticket.operator, ticket.model, *usage) if fact)})"


def _lineage(standings: Standings, candidate: Candidate) -> str:
    rows, before = [], None
    for step in standings.archive.lineage(candidate):
        share = change(before, step)
        gain = "" if share is None else f"{share:+.2%}"
        note = f"(on the {gpu}) {step.note}" if (gpu := standings.other_gpu(step)) else step.note
        rows.append([step.id, microseconds(step.time_us), gain, standings.standing(step), step.origin, note])
        before = step if step.status == "ok" else before
    return layout.table(rows, right=(1, 2)) if len(rows) > 1 else ""
