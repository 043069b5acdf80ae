"""Ask and tell: a prompt goes out under a ticket, and its reply comes back as a candidate in the queue."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

from ..evaluator.protocol import UsageError
from ..programs import edits
from ..search import selection
from ..search.archive import Archive
from ..settings import Settings
from ..storage.records import Candidate, Origin, Ticket
from .prompting import Prompter


@dataclass(frozen=True)
class Spending:
    replies: int = 0
    tokens: int = 0
    cost: float | None = None  # Dollars, where a price is known.


def spending(archive: Archive) -> Spending:
    return Spending(*archive.store.get("spending", ()))


class Study:
    def __init__(self, archive: Archive, settings: Settings) -> None:
        self.archive, self.store, self.seed = archive, archive.store, settings.random_seed
        self.prompter = Prompter(archive, self.store.get("templates", {}), settings.hint)

    def ask(self, lean: bool = False) -> Ticket:
        with self.store.transaction():
            number = self.store.next_number(Ticket)
            plan = selection.plan(self.archive, number, random.Random(f"{self.seed} {number}"))
            ticket = Ticket(
                number=number,
                id=f"t{number}",
                operator=plan.operator,
                parent=plan.parent.id,
                parent_score=plan.parent.score,
                others=" ".join(other.id for other in plan.others),
                island=plan.island,
                repairs=plan.repairs,
                created=self.store.now(),
                prompt=self.prompter.render(plan, number, lean),
            )
            return self.store.save(ticket)

    def tell(
        self, ticket_id: str, reply: str, origin: Origin = "agent", cut_short: bool = False
    ) -> Candidate:
        with self.store.transaction():
            ticket = self.store.save(replace(self._open(ticket_id), reply=reply))
            parent, idea = self.archive.candidate(ticket.parent), edits.idea(reply)
            try:
                source = edits.apply_reply(self.archive.source(parent), reply, cut_short)
            except edits.NoProgram as refusal:
                if cut_short or "SEARCH" not in reply:  # Only edits that missed are worth sending back.
                    ticket = replace(ticket, repairs=0)
                return self.archive.add(None, origin, idea, parent, ticket, str(refusal))
            return self.archive.add(source, origin, idea, parent, ticket)

    def give_up(self, ticket: Ticket, model: str, reason: str) -> None:
        """Close a ticket that will get no reply."""
        with self.store.transaction():
            ticket = self.store.save(replace(ticket, model=model, reply="", repairs=0))
            self.archive.add(None, "llm", "", self.archive.candidate(ticket.parent), ticket, reason)

    def charge(
        self, ticket_id: str, model: str, input_tokens: int, output_tokens: int, cost: float | None
    ) -> None:
        with self.store.transaction():
            self.store.execute(
                "UPDATE tickets SET model = ?, input_tokens = ?, output_tokens = ?, cost = ? WHERE id = ?",
                *(model, input_tokens, output_tokens, cost, ticket_id),
            )
            spent = spending(self.archive)
            total = spent.cost if cost is None else (spent.cost or 0) + cost
            self.store.put(
                "spending", [spent.replies + 1, spent.tokens + input_tokens + output_tokens, total]
            )

    def _open(self, ticket_id: str) -> Ticket:
        ticket = self.store.first(Ticket, "WHERE id = ?", ticket_id.strip())
        if ticket is None:
            raise UsageError(f"{self.store.folder} has no ticket {ticket_id!r}. `evolve ask` gives one.")
        if ticket.reply is not None:
            child = self.store.value("SELECT id FROM candidates WHERE ticket = ?", ticket.id)
            raise UsageError(f"Ticket {ticket.id} is used: it gave {child}. `evolve ask` gives a new one.")
        return ticket
