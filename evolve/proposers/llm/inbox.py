"""A reply is saved to a file as soon as it arrives, so that a kill before the next commit cannot lose it."""

from __future__ import annotations

import contextlib
import json

from ...storage import stored
from ...storage.records import Ticket
from ...storage.store import Store
from ..agent import Study
from .client import Reply


def put(store: Store, ticket_id: str, reply: Reply) -> None:
    """Any thread may call this. If the disk is full, the next commit says so."""
    with contextlib.suppress(OSError):
        (store.folder / f"reply-{ticket_id}.json").write_text(json.dumps(stored.Reply.dump(reply)))


def keep(study: Study, ticket_id: str, reply: Reply) -> None:
    """Move a reply into the archive, unless another process has."""
    with (store := study.store).transaction():
        if (ticket := store.by_id(Ticket, ticket_id)) and ticket.reply is None:
            study.tell(ticket_id, reply.text, "llm", reply.cut_short)
            study.charge(ticket_id, reply)
        store.on_commit(lambda: (store.folder / f"reply-{ticket_id}.json").unlink(missing_ok=True))


def recover(study: Study) -> None:
    """Keep the replies that a killed process had received."""
    with study.store.batch():
        for path in sorted(study.store.folder.glob("reply-*.json")):
            try:
                reply = stored.Reply.load(json.loads(path.read_bytes()), Reply)
            except (OSError, ValueError):  # Another process is writing it, or was killed as it did.
                continue
            keep(study, path.stem.removeprefix("reply-"), reply)
