"""A reply's way into the archive. The thread that receives it stashes it, so that a kill cannot lose it."""

from __future__ import annotations

from dataclasses import asdict

from ...storage.store import Store
from ..agent import Study
from .client import Reply

REPLY = "reply-"


def put(store: Store, ticket_id: str, reply: Reply) -> None:
    store.stash(REPLY + ticket_id, asdict(reply))


def keep(study: Study, ticket_id: str, reply: Reply) -> None:
    """Move a reply into the archive, unless another process has."""
    with study.store.transaction():
        if study.store.value("SELECT reply IS NULL FROM tickets WHERE id = ?", ticket_id):
            study.tell(ticket_id, reply.text, "llm", reply.cut_short)
            charge(study, ticket_id, reply)
        study.store.unstash(REPLY + ticket_id)


def charge(study: Study, ticket_id: str, reply: Reply) -> None:
    study.charge(ticket_id, reply.model, reply.input_tokens, reply.output_tokens, reply.cost)


def recover(study: Study) -> None:
    """Keep what a process that was killed had received."""
    with study.store.batch():
        for ticket_id, fields in study.store.stashed(REPLY).items():
            keep(study, ticket_id, Reply(**fields))
