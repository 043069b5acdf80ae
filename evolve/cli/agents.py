"""`ask`, `tell` and `propose`: the ways in for a coding agent, or for a model on another machine."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from ..support.files import user_path
from ..support.text import against_baseline, microseconds
from . import options, terminal
from .options import MODELS, PROMPTS, RAY, RUNS, AsJson, RunName, RunsDir
from .search import quoted, resumable

if TYPE_CHECKING:
    from ..report.standings import Standings
    from ..storage.records import Candidate


@options.taking(PROMPTS)
def ask(name: RunName = None, as_json: AsJson = False, runs_dir: RunsDir = RUNS, **given: Any) -> None:
    """Print the next prompt and its ticket. Many tickets can be open at once.

    Example: evolve ask --json
    """
    from ..run import Run

    ticket = Run(name, runs_dir).ask(**options.gather(given))
    if as_json:
        terminal.say_json({"ticket": ticket.id, "prompt": ticket.prompt})
    else:
        terminal.say(f"{ticket.prompt}\nTicket: {ticket.id}")


@options.taking(RAY)
def tell(
    ticket: Annotated[str, Option(metavar="T", help="The ticket that `ask` gave.")],
    reply: Annotated[
        Path, Option(metavar="FILE", parser=user_path, help="The reply, or - for standard input.")
    ],
    name: RunName = None,
    queue_only: Annotated[bool, Option("--queue-only", help="Leave it for `resume` to evaluate.")] = False,
    as_json: AsJson = False,
    runs_dir: RunsDir = RUNS,
    **given: Any,
) -> None:
    """Queue the reply to a prompt, and evaluate it if the run's GPU is here.

    Example: evolve tell --ticket t1 --reply reply.md
    """
    from ..programs import program
    from ..report.standings import Standings
    from ..run import Run
    from .documents import candidate_json

    run = Run(name, runs_dir)
    text = program.decode(sys.stdin.buffer, "reply") if str(reply) == "-" else program.read(reply, "reply")
    with resumable(run), contextlib.redirect_stdout(sys.stderr):  # Ray prints news of its nodes.
        candidate = run.tell(ticket, text, evaluate=not queue_only, **options.gather(given))
    if as_json:
        terminal.say_json(candidate_json(run._archive, candidate))
    elif candidate.status == "queued":
        terminal.say(f"{candidate.id} is queued. With the run's GPU: evolve resume {quoted(run.folder)}")
    elif candidate.status == "ok":
        time = microseconds(candidate.time_us, candidate.error_us)
        terminal.say(f"{candidate.id} is ok: {time}; {_standing(Standings(run._archive), candidate)}.")
    else:
        terminal.say(f"{candidate.id} is {candidate.status}: {candidate.reason}")
    raise Exit({"ok": 0, "queued": 0, "duplicate": 0, "infra_error": 2}.get(candidate.status, 1))


def _standing(standings: Standings, candidate: Candidate) -> str:
    """The best's own time may be from another load, so it is given as it would be beside this one."""
    if standings.standing(candidate) == "best":
        return f"the new best, {against_baseline(standings.result, standings.baseline_name)}"
    if (behind := standings.behind_best(candidate)) is None or not candidate.time_us:
        return "no kernel is confirmed yet"
    return f"the best is {microseconds(candidate.time_us / (1 + behind))} under the same load"


@options.taking(MODELS)
def propose(
    name: RunName = None,
    count: Annotated[int, Option("-n", min=1, metavar="N", help="How many.")] = 1,
    runs_dir: RunsDir = RUNS,
    **given: Any,
) -> None:
    """Queue a model's proposals without evaluating them.

    Example: evolve propose -n 20 --model gpt-6.1-terra
    """
    from ..run import Run

    terminal.notices.to_stdout = True
    run = Run(name, runs_dir)
    with resumable(run):
        statuses = Counter(candidate.status for candidate in run.propose(count, **options.gather(given)))
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    terminal.say(f"Proposals: {counts or 'none'}.")
    terminal.say(f"With the run's GPU: evolve resume {quoted(run.folder)} --iterations 0")
