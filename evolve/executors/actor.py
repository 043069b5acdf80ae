"""What Ray runs on a node. It is sent by value, so it can tell if evolve is missing or differs there."""

from __future__ import annotations

import hashlib
import socket
import zlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..evaluator.protocol import Problem
    from .worker import WorkerInfo


def code_digest() -> str | None:
    """A digest of the code that judges, since two checkouts can share a version number."""
    spec = find_spec("evolve")
    if not (spec and spec.origin):
        return None
    package = Path(spec.origin).parent
    files = [*sorted((package / "evaluator").rglob("*.py")), *package.glob("executors/worker.py")]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:12]


class Actor:
    def identify(self) -> tuple[str, str | None]:
        return socket.gethostname(), code_digest()

    def start(
        self, problem: Problem, gpu: str, number: int, hidden: Sequence[Path], attached: Sequence[bytes]
    ) -> WorkerInfo:
        from ..evaluator import attachments, device
        from .worker import DeviceWorker

        for content in attached:
            attachments.put(content)
        if not hasattr(self, "_worker"):
            card = device.find(gpu)  # Ray leaves one GPU in view.
            if card == device.CPU:  # Another host's is another CPU, with a baseline of its own.
                card = replace(card, slot=zlib.crc32(f"{socket.gethostname()} {number}".encode()))
            self._worker = DeviceWorker(problem, card, hidden, max(1, len(device.installed())))
        return self._worker.start()

    def forward(self, method: str, *arguments: object) -> Any:
        return getattr(self._worker, method)(*arguments)

    def ping(self) -> None:
        """Returns if the actor is alive."""
