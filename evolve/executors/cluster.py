"""The cards of a Ray cluster, with an actor for each. Ray places the actors, and the pool does the rest."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..evaluator.protocol import Job, Problem, Result, UsageError
from ..settings import Settings
from ..support.threads import spawn
from .actor import Actor, edition
from .connection import Connection, Gone
from .pool import Pool
from .worker import Greeting

LEAST_PATIENCE, PATIENCE = 30.0, 300.0  # Seconds without a worker. Between them, the budget.
POLL_SECONDS = 1.0
THREADS = 32  # In an actor: its jobs, and the calls that must get past them.
log = logging.getLogger("evolve")


@contextlib.contextmanager
def on_ray(
    problem: Problem, gpu: str, settings: Settings, hidden: Sequence[Path] = (), home: str | None = None
) -> Iterator[Cluster]:
    assert settings.ray
    patience = min(PATIENCE, max(LEAST_PATIENCE, settings.budget or PATIENCE))
    hidden = [*hidden, Path.home(), Path.cwd()]  # The nodes may share them.
    with (
        Connection(settings.ray) as connection,
        Cluster(connection, problem, gpu, hidden, settings.workers, home, patience) as cluster,
    ):
        yield cluster


class Cluster(Pool):
    def __init__(
        self,
        connection: Connection,
        problem: Problem,
        gpu: str,
        hidden: Sequence[Path] = (),
        most: int | None = None,
        home: str | None = None,
        patience: float = PATIENCE,
    ) -> None:
        """Takes every card of the kind `gpu`, or at `most` so many, now and as they join."""
        super().__init__(patience)
        self._connection, self._gpu, self._most = connection, gpu, most
        self._problem, self._hidden, self._edition = problem, hidden, edition()
        self._ended, self._actors = threading.Event(), dict[int, Any]()
        count, present = connection.offer(gpu)[0], f"The Ray cluster has {connection.describe()}."
        if count:
            log.info(f"{present} This run takes {min(count, most or count)}, as they are free.")
        else:
            log.warning(f"{present} Waiting {patience:.0f} s for a node with {gpu!r} to join.")
        try:
            spawn(self._recruit)
            self.open(home)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._ended.set()
        super().close()
        for handle in list(self._actors.values()):
            self._connection.kill(handle)

    def _recruit(self) -> None:
        posts = 0
        while not self._ended.is_set():
            with contextlib.suppress(Gone):
                count, needs = self._connection.offer(self._gpu)
                while posts < min(count, self._most or count):
                    spawn(partial(self._staff, posts := posts + 1, needs))
            self._ended.wait(POLL_SECONDS)

    def _staff(self, post: int, needs: dict[str, Any]) -> None:
        """Keep an actor in this post. While no card is free for it, it waits in Ray's queue."""
        while not self._ended.is_set():
            with contextlib.suppress(Gone):
                handle = self._actors[post] = self._connection.create(Actor, THREADS, needs)
                try:
                    if not self._ended.is_set():
                        self._employ(handle, post)
                finally:
                    self._connection.kill(handle)
            self._ended.wait(POLL_SECONDS)

    def _employ(self, handle: Any, post: int) -> None:
        """Until it dies. One that cannot judge is kept too, or its successor would get the same card."""
        host, theirs = self._connection.call(handle.introduce)
        start = partial(self._start_judge, handle, post, host, theirs)
        self.add(worker := Remote(f"worker {post} on {host}", self._connection, handle, start))
        try:
            while not self._ended.wait(POLL_SECONDS):
                self._connection.call(handle.ping)
        except Gone as gone:
            self.remove(worker, str(gone))

    def _start_judge(self, handle: Any, post: int, host: str, theirs: str | None) -> Greeting:
        if theirs != self._edition:
            found = f"another version of evolve ({theirs}, not {self._edition})" if theirs else "no evolve"
            raise UsageError(
                f"The Python that runs Ray on {host} has {found}. Install the one that is here on every node."
            )
        try:
            greeting: Greeting = self._connection.call(
                handle.start, self._problem, self._gpu, post, self._hidden
            )
        except UsageError as error:
            raise UsageError(f"On {host}: {error}") from None
        return greeting


class Remote:
    """A `Worker` in an actor."""

    def __init__(self, name: str, connection: Connection, handle: Any, start: partial[Greeting]) -> None:
        self.name, self.start = name, start
        self._call = partial(connection.call, handle.forward)

    def alive(self) -> bool:
        with contextlib.suppress(Gone):
            return bool(self._call("alive"))
        return False

    def evaluate(self, job: Job) -> Result:
        try:
            result: Result = self._call("evaluate", job)
        except Gone as gone:
            return Result("infra_error", str(gone))
        return result

    def stop(self) -> None:
        with contextlib.suppress(Gone):
            self._call("stop")
