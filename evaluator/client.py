"""Starts a judge and sends it jobs. This side imports no torch."""

from __future__ import annotations

import contextlib
import itertools
import logging
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from pathlib import Path

from . import formats, rules
from .device import CPU, Card
from .ipc.channel import Channel
from .protocol import Brief, Job, Json, Machine, Problem, Result, UsageError


class Evaluator:
    """One judge on one GPU. `evaluate` may be called from many threads, whose compiles then overlap."""

    def __init__(
        self,
        task: str | Problem,
        card: Card,
        hidden: Sequence[Path] = (),
        *,
        on_launch: Callable[[Evaluator], None] = lambda _: None,
    ) -> None:
        """Candidates cannot see the `hidden` folders, the home folder or the working directory.

        `on_launch` is called before the long wait for the judge, so that another thread can close it.
        """
        if sys.platform != "linux":
            raise UsageError(
                "Kernels are evaluated on Linux only. Here, use --queue-only, `propose` and `show`."
            )
        from .sandbox import view

        problem = formats.find(task) if isinstance(task, str) else task
        self._channel, far = Channel.pair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the judge
        self._process = subprocess.Popen(
            [*view.python_command("evolve.evaluator.judge"), str(far.fileno())],
            env=view.clean_environment() | {"CUDA_VISIBLE_DEVICES": "" if card == CPU else card.uuid},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[far.fileno()],
            start_new_session=True,  # Ctrl-C is for the client to handle.
        )
        far.close()
        self._lock, self._ids = threading.Lock(), itertools.count()
        self._waiting: dict[int, Future[Result]] = {}
        self.alive = True
        try:
            on_launch(self)
            folders = [str(path.absolute()) for path in (Path.home(), Path.cwd(), *hidden)]
            setup = {"problem": asdict(problem), "card": asdict(card), "hidden": folders}
            self.machine, self.brief = self._set_up(setup)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._listen, daemon=True).start()

    def _set_up(self, setup: Json) -> tuple[Machine, Brief]:
        try:
            self._channel.send(setup)
            hello = self._receive()
        except (EOFError, OSError):
            raise UsageError(
                f"The judge did not start: {self._last_log_line()}\nTry `evolve doctor`."
            ) from None
        if "error" in hello:
            raise UsageError(hello["error"])
        return Machine(**hello["machine"]), Brief(**hello["brief"])

    def evaluate(self, job: Job) -> Result:
        if refusal := self._apply_rules(job):
            return refusal
        answer: Future[Result] = Future()
        with self._lock:
            if not self.alive:
                return Result("infra_error", "the judge has stopped")
            self._waiting[number := next(self._ids)] = answer
            with contextlib.suppress(OSError):  # The listener sees the same, and answers.
                self._channel.send({"id": number, "job": asdict(job)})
        return answer.result()

    def _apply_rules(self, job: Job) -> Result | None:
        """The result of a job that the leaderboard's rules keep from the judge."""
        if not (job.submission_rules and self.brief.leaderboard and job.mode in ("screen", "compare")):
            return None
        submission = rules.as_submitted(job.source, self.brief.leaderboard, self.machine.gpu, self.brief.gpus)
        try:
            reason = rules.violation(submission)
        except UsageError as error:
            return Result("infra_error", str(error))
        if reason is None:
            return None
        reason += " (--no-submission-rules lifts this)"
        return Result("rejected", reason, baseline_us=self.machine.baseline_us)

    def _receive(self) -> Json:
        """The judge's next answer. Its notices go to the log."""
        while "notice" in (message := self._channel.receive()):
            logging.getLogger("evolve").warning(message["notice"])
        return message

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self._receive()
                self._waiting.pop(message["id"]).set_result(Result.from_json(message["result"]))
        with self._lock:
            self.alive = False
            for answer in self._waiting.values():
                answer.set_result(Result("infra_error", f"the judge died: {self._last_log_line()}"))

    def _last_log_line(self) -> str:
        with contextlib.suppress(ValueError):  # Closed.
            self._log.seek(0)
            for line in reversed(self._log.read().decode(errors="replace").strip().splitlines()):
                return line
        return "it was killed"

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()
        self._log.close()
