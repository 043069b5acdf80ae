"""Where a reply waits for the archive. The thread that receives it puts it here, so a kill cannot lose it."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

from ..store import Store
from ..study import Study
from .client import Reply


def put(store: Store, ticket_id: str, reply: Reply) -> None:
    """From any thread. Where the disk is full, `keep` will say so."""
    path, text = _path(store, ticket_id), json.dumps(asdict(reply))
    with contextlib.suppress(OSError):
        path.write_text(text, encoding="ascii")


def keep(study: Study, ticket_id: str, reply: Reply) -> None:
    """Move a reply into the archive, unless another process has."""
    store = study.store
    with store.transaction():
        if store.value("SELECT reply IS NULL FROM tickets WHERE id = ?", ticket_id):
            study.tell(ticket_id, reply.text, "llm", reply.cut_short)
            study.charge(ticket_id, reply.model, reply.input_tokens, reply.output_tokens, reply.cost)
        store.on_commit(lambda: _path(store, ticket_id).unlink(missing_ok=True))


def recover(study: Study) -> None:
    """Keep what a process that was killed had received."""
    with study.store.batch():
        for path in sorted(study.store.folder.glob("reply-*.json")):
            try:
                reply = Reply(**json.loads(path.read_bytes()))
            except (OSError, ValueError, TypeError):  # Its writer is still at it, or died at it.
                continue
            keep(study, path.stem.removeprefix("reply-"), reply)


def _path(store: Store, ticket_id: str) -> Path:
    return store.folder / f"reply-{ticket_id}.json"
