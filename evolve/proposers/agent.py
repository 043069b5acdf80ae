"""Ask and tell: a prompt goes out under a ticket, and its reply comes back as a candidate in the queue."""

import contextlib
import json
import random
from dataclasses import dataclass, replace

from ..evaluator.protocol import UsageError
from ..programs import edits, replies
from ..programs.replies import clean
from ..search import selection
from ..search.archive import Archive
from ..settings import Settings
from ..storage import stored
from ..storage.records import Candidate, Origin, Ticket
from .llm.client import Reply
from .prompting import Prompter


@dataclass(frozen=True)
class Spending:
    replies: int = 0
    tokens: int = 0
    cost: float | None = None  # Dollars, where a price is known.


def spending(archive: Archive) -> Spending:
    return stored.Spending.load(archive.store.get("spending", ()), Spending)


class Study:
    def __init__(self, archive: Archive, settings: Settings) -> None:
        self.archive, self.store, self.seed = archive, archive.store, settings.random_seed
        self.prompter = Prompter(archive, self.store.get("templates", {}), settings.hint)

    def ask(self, lean: bool = False) -> Ticket:
        with self.store.transaction():
            number = self.store.next_number(Ticket)
            plan = selection.plan(self.archive, random.Random(f"{self.seed} {number}"))
            prompt = clean(self.prompter.render(plan, number, lean))
            return self.store.save(plan.ticket(number, self.store.now(), prompt))

    def tell(
        self, ticket_id: str, reply: str, origin: Origin = "agent", cut_short: bool = False
    ) -> Candidate:
        ticket_id, reply = clean(ticket_id), clean(reply)
        with self.store.transaction():
            ticket = self.store.save(replace(self._open(ticket_id), reply=reply))
            parent, idea = self.archive.candidate(ticket.parent), replies.idea(reply)
            entry_point = self.archive.brief.entry_point
            names = [entry_point] if entry_point else replies.ENTRY_POINTS
            try:
                source = edits.apply_reply(self.archive.source(parent), reply, cut_short, names)
            except replies.NoProgram as refusal:
                if cut_short or "SEARCH" not in reply:  # Only edits that missed are worth sending back.
                    ticket = replace(ticket, repairs=0)
                return self.archive.add(None, origin, idea, parent, ticket, str(refusal))
            return self.archive.add(source, origin, idea, parent, ticket)

    def give_up(self, ticket: Ticket, model: str, reason: str) -> None:
        """Close a ticket that will get no reply."""
        with self.store.transaction():
            ticket = self.store.save(replace(ticket, model=model, reply="", repairs=0))
            self.archive.add(None, "llm", "", self.archive.candidate(ticket.parent), ticket, reason)

    def charge(self, ticket_id: str, reply: Reply) -> None:
        """Add a reply's tokens and cost to its ticket, and to the run's total."""
        with self.store.transaction():
            ticket, spent = self.store.by_id(Ticket, ticket_id), spending(self.archive)
            assert ticket
            read, written, cost = reply.input_tokens, reply.output_tokens, reply.cost
            self.store.save(
                replace(ticket, model=reply.model, input_tokens=read, output_tokens=written, cost=cost)
            )
            dollars = spent.cost if cost is None else (spent.cost or 0) + cost
            total = Spending(spent.replies + 1, spent.tokens + read + written, dollars)
            self.store.put("spending", stored.Spending.dump(total))

    def back_up(self, ticket_id: str, reply: Reply) -> None:
        """Save a reply to a file as it arrives, so that a kill before the next commit cannot lose it.

        Any thread may call this. If the disk is full, the next commit says so.
        """
        with contextlib.suppress(OSError):
            (self.store.folder / f"reply-{ticket_id}.json").write_text(json.dumps(stored.Reply.dump(reply)))

    def keep(self, ticket_id: str, reply: Reply) -> None:
        """Move a reply from its file into the archive, unless another process has."""
        with (store := self.store).transaction():
            if (ticket := store.by_id(Ticket, ticket_id)) and ticket.reply is None:
                self.tell(ticket_id, reply.text, "llm", reply.cut_short)
                self.charge(ticket_id, reply)
            store.on_commit(lambda: (store.folder / f"reply-{ticket_id}.json").unlink(missing_ok=True))

    def recover(self) -> None:
        """Keep the replies that a killed process had received."""
        with self.store.batch():
            for path in sorted(self.store.folder.glob("reply-*.json")):
                try:
                    reply = stored.Reply.load(json.loads(path.read_bytes()), Reply)
                except (OSError, ValueError):  # Another process is writing it, or was killed as it did.
                    continue
                self.keep(path.stem.removeprefix("reply-"), reply)

    def _open(self, ticket_id: str) -> Ticket:
        ticket = self.store.by_id(Ticket, ticket_id.strip())
        if ticket is None:
            raise UsageError(f"{self.store.folder} has no ticket {ticket_id!r}. `evolve ask` gives one.")
        if ticket.reply is not None:
            child = self.store.where(Candidate, "ticket", ticket.id)[0].id
            raise UsageError(f"Ticket {ticket.id} is used: it gave {child}. `evolve ask` gives a new one.")
        return ticket
