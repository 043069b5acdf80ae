"""The GPUs of a Ray cluster, with an actor for each. Ray places the actors, and the pool does the rest."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..evaluator import attachments
from ..evaluator.protocol import Job, Problem, Result, UsageError
from ..settings import Settings
from ..support.threads import spawn
from .actor import Actor, code_digest
from .connection import ActorLost, Connection
from .pool import Pool
from .worker import WorkerInfo

LEAST_PATIENCE, PATIENCE = 30.0, 300.0  # The wait for a worker is the run's budget, within these seconds.
POLL_SECONDS = 1.0
THREADS = 32  # In an actor: its jobs, and the calls that must get past them.
log = logging.getLogger("evolve")


@contextlib.contextmanager
def on_ray(
    problem: Problem, gpu: str, settings: Settings, hidden: Sequence[Path] = (), primary: str | None = None
) -> Iterator[Pool]:
    assert settings.ray
    hidden = [*hidden, Path.home(), Path.cwd()]  # The nodes may share them.
    with Connection(settings.ray) as connection, Cluster(connection, problem, gpu, settings, hidden) as pool:
        pool.open(primary)
        yield pool


class Cluster(Pool):
    def __init__(
        self, connection: Connection, problem: Problem, gpu: str, settings: Settings, hidden: Sequence[Path]
    ) -> None:
        """Takes every GPU of the kind `gpu`, or at most `settings.workers`, now and as they join."""
        patience = min(PATIENCE, max(LEAST_PATIENCE, settings.budget or PATIENCE))
        super().__init__(patience)
        self._connection, self._gpu, self._most = connection, gpu, settings.workers
        self._problem, self._hidden, self._digest = problem, hidden, code_digest()
        self._ended, self._actors = threading.Event(), dict[int, Any]()
        count, present = connection.offer(gpu)[0], f"The Ray cluster has {connection.describe()}."
        if count:
            log.info(f"{present} This run takes {min(count, self._most or count)}, as they are free.")
        else:
            log.warning(f"{present} Waiting {patience:.0f} s for a node with {gpu!r} to join.")
        spawn(self._watch_for_gpus)

    def close(self) -> None:
        self._ended.set()
        super().close()
        for handle in list(self._actors.values()):
            self._connection.kill(handle)

    def _watch_for_gpus(self) -> None:
        actors = 0
        while not self._ended.is_set():
            with contextlib.suppress(ActorLost):
                count, needs = self._connection.offer(self._gpu)
                while actors < min(count, self._most or count):
                    spawn(partial(self._keep_actor_running, actors := actors + 1, needs))
            self._ended.wait(POLL_SECONDS)

    def _keep_actor_running(self, number: int, needs: dict[str, Any]) -> None:
        """Replace this actor whenever it dies. While no GPU is free for it, it waits in Ray's queue."""
        while not self._ended.is_set():
            with contextlib.suppress(ActorLost):
                handle = self._actors[number] = self._connection.create(Actor, THREADS, needs)
                try:
                    if not self._ended.is_set():
                        self._use_actor(handle, number)
                finally:
                    self._connection.kill(handle)
            self._ended.wait(POLL_SECONDS)

    def _use_actor(self, handle: Any, number: int) -> None:
        """Use it until it dies. A faulty one is kept too, or its successor would get the same GPU."""
        host, theirs = self._connection.call(handle.identify)
        start = partial(self._start_judge, handle, number, host, theirs)
        self.add(worker := Remote(f"worker {number} on {host}", self._connection, handle, start))
        try:
            while not self._ended.wait(POLL_SECONDS):
                self._connection.call(handle.ping)
        except ActorLost as lost:
            self.remove(worker, str(lost))

    def _start_judge(self, handle: Any, number: int, host: str, theirs: str | None) -> WorkerInfo:
        if theirs != self._digest:
            found = f"another version of evolve ({theirs}, not {self._digest})" if theirs else "no evolve"
            raise UsageError(
                f"The Python that runs Ray on {host} has {found}. Install the one that is here on every node."
            )
        attached = [attachments.path(digest).read_bytes() for digest in attachments.of(self._problem)]
        try:
            info: WorkerInfo = self._connection.call(
                handle.start, self._problem, self._gpu, number, self._hidden, attached
            )
        except UsageError as error:
            raise UsageError(f"On {host}: {error}") from None
        return info


class Remote:
    """A `Worker` in an actor."""

    def __init__(self, name: str, connection: Connection, handle: Any, start: partial[WorkerInfo]) -> None:
        self.name, self.start = name, start
        self._call = partial(connection.call, handle.forward)

    def alive(self) -> bool:
        with contextlib.suppress(ActorLost):
            return bool(self._call("alive"))
        return False

    def evaluate(self, job: Job) -> Result:
        try:
            result: Result = self._call("evaluate", job)
        except ActorLost as lost:
            return Result("infra_error", str(lost))
        return result

    def stop(self) -> None:
        with contextlib.suppress(ActorLost):
            self._call("stop")
