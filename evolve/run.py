"""A run, with the steps that a person or a program takes on it. Each command is a thin layer over one."""

import contextlib
import logging
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from . import proposers
from .evaluator import attachments
from .evaluator.protocol import UsageError
from .executors import Executor, open_executor, placing
from .export import Export, export
from .proposers import prompting
from .proposers.agent import Study
from .proposers.llm import proposer as llm
from .search import creation
from .search.archive import Archive
from .search.evaluations import job
from .search.loop import TICK_SECONDS, Loop
from .search.promotion import Promotion
from .search.proposals import Proposals, Proposer
from .search.snapshot import EvalRequest, Snapshot
from .settings import ENDPOINT, FIXED, PER_COMMAND, PLACE, UNSTORED, Settings, resolve
from .storage import folders
from .storage.records import Candidate, Ticket
from .storage.store import Store
from .support import text, threads
from .support.files import user_path

__all__ = ["Run", "UsageError"]
log = logging.getLogger("evolve")


class Run:
    """Options have the names of the command line's, with underscores. Bad input raises `UsageError`."""

    def __init__(self, run: str | Path | None = None, runs_dir: str | Path = "runs") -> None:
        """Open a run by its name or path, or else the latest."""
        self.folder = folders.find(run, user_path(runs_dir))
        self._archive = Archive(Store(self.folder))
        self._store = self._archive.store
        self._place: dict[str, Any] = {}  # The workers and the model command, which the folder does not keep.
        self._has_named_files = False
        self._open_executor: Callable[..., contextlib.AbstractContextManager[Executor]] = open_executor

    @classmethod
    def create(cls, runs_dir: str | Path = "runs", queue_only: bool = False, **options: Any) -> Self:
        """Make a run and queue its seeds. With `queue_only`, its GPU need not be here.

        `task` may be a function or a Module, with `examples` of its arguments.
        """
        objects = _given({"examples": options.pop("examples", None)})
        if not isinstance(code := options.get("task"), str | Path | None):
            objects["code"], options["task"] = code, getattr(code, "__name__", type(code).__name__)
        settings = resolve({}, (), options)
        proposers.check(settings)
        if settings.prompts:
            prompting.read_overrides(Path(settings.prompts))
        if "llm" in settings.proposers and not queue_only and settings.iterations != 0:
            llm.connect(settings)
        if not queue_only:
            settings = replace(settings, gpu=placing.kind(settings))
        run = cls(
            creation.create_run(settings, user_path(runs_dir), queue_only or bool(settings.ray), **objects)
        )
        run._update_settings(options)
        run._name_files()
        return run

    @property
    def best(self) -> Candidate | None:
        """The confirmed winner."""
        return self._archive.leader()

    @property
    def candidates(self) -> list[Candidate]:
        return self._archive.candidates()

    def source(self, id: str) -> str:
        return self._archive.source(self._archive.candidate(id))

    def search(self, _watch: Callable[[Snapshot], None] = lambda _: None, **options: Any) -> str:
        """Evaluate the queue, and search on until a limit is reached. Return which limit."""
        started = time.monotonic()
        with folders.evaluating(self.folder), self._logged():
            gpu = placing.moved(self._archive.gpu, self._resolve(options), asked="gpu" in _given(options))
            settings = self._update_settings(options)
            Study(self._archive, settings).recover()
            self._name_files()
            proposals = Proposals(self._proposers(settings), settings)
            with contextlib.closing(proposals), self._executor(gpu, settings) as executor:
                self._archive.prepare_search()
                self._archive.write_best()  # A kill can leave best.py behind the archive.
                loop = Loop(self._archive, executor, proposals, settings, started)
                try:
                    why = loop.run(_watch)
                except KeyboardInterrupt:
                    loop.record_results()
                    raise
            proposals.raise_trouble()
            log.info(f"Stopped after {time.monotonic() - started:.0f} s: {why}.")
        return why

    def ask(self, **options: Any) -> Ticket:
        """The next prompt, as `.prompt`, and its ticket, as `.id`."""
        self._name_files()
        return Study(self._archive, self._update_settings(options)).ask()

    def tell(self, ticket: str, reply: str, evaluate: bool = True, **options: Any) -> Candidate:
        """Queue the reply to a prompt, and evaluate the queue if the run's GPU is here."""
        settings = self._update_settings(options)
        candidate = Study(self._archive, settings).tell(ticket, reply)
        evaluate = evaluate and placing.in_reach(self._archive.gpu, settings)
        while evaluate and candidate.status == "queued":
            try:
                self.search(iterations=0)
            except folders.Busy:  # That process will evaluate it, or end.
                time.sleep(0.25)
            candidate = self._archive.candidate(candidate.id)
        return candidate

    def propose(self, count: int, **options: Any) -> list[Candidate]:
        """Queue so many of a model's proposals, without evaluating them."""
        settings = self._update_settings(options | {"iterations": count})
        before = self._store.next_number(Candidate)
        self._name_files()
        with self._logged(), contextlib.closing(llm.Llm(self._archive, settings, evaluated=False)) as model:
            proposals = Proposals([model], settings)
            while not (why := proposals.supply().limit_reached) or model.pending:
                if why or not proposals.make_one(worker_is_idle=False):
                    if model.trouble and not model.will_retry and not model.pending:
                        raise UsageError(model.trouble)
                    wait(list(model.pending) or [Future()], TICK_SECONDS, FIRST_COMPLETED)
                    model.collect()
            if model.made < count:
                log.warning(f"Stopped early: {why}.")
        return [each for each in self._archive.candidates(since=before) if each.origin == "llm"]

    def export(
        self, path: str | Path, id: str | None = None, form: str | None = None, **options: Any
    ) -> Export:
        """Write the best kernel, or the one with this id. If it has only been screened, confirm it first."""
        candidate = self.best if id is None else self._archive.candidate(id)
        if candidate is None:
            resume = f"evolve resume {shlex.quote(str(self.folder))}"
            raise UsageError(f"{self.folder} has no confirmed kernel yet. Go on with `{resume}`.")
        if candidate.status == "ok" and not self._archive.latest(candidate, "confirm"):
            log.info(f"{candidate.id} has only been screened, so it is confirmed first.")
            candidate = self._confirm(candidate, self._update_settings(options))
        if candidate.status != "ok":
            cause = f" ({candidate.reason})" if candidate.reason else ""
            raise UsageError(f"{candidate.id} is {candidate.status}{cause}. Export one that is ok.")
        return export(self._archive, candidate, user_path(path), form)

    def _name_files(self) -> None:
        """Until the run's first prompt, each command says which of the user's code a model would see."""
        if self._has_named_files or self._store.by_id(Ticket, "t1"):
            return
        self._has_named_files, spec = True, self._archive.problem.spec
        if excerpts := spec.get("excerpts"):
            names = [
                "your script or notebook" if file == f"{spec['embedded']}.py" else file for file in excerpts
            ]
            log.warning(f"Prompts will show code from {', '.join(names)}, and no values of tensors.")

    def _proposers(self, settings: Settings) -> list[Proposer]:
        return proposers.create(self._archive, settings) if settings.iterations != 0 else []

    def _confirm(self, candidate: Candidate, settings: Settings) -> Candidate:
        gpu = placing.moved(self._archive.gpu, settings, asked=False)
        with self._executor(gpu, replace(settings, workers=1)) as executor:
            request = EvalRequest(candidate, "confirm")
            result = executor.submit(job(self._archive, settings, request)).result()
            Promotion(self._archive).record(request, result)
        if result.status == "infra_error":
            raise UsageError(f"The machine failed: {result.reason}\nTry again, or try `evolve doctor`.")
        return self._archive.candidate(candidate.id)

    def _resolve(self, options: Mapping[str, Any]) -> Settings:
        """The settings for this command."""
        kept, given = self._store.get("settings"), _given(options)
        replaced = [*PLACE] * bool(given.keys() & PLACE) + ["model_command"] * bool(given.keys() & ENDPOINT)
        remembered = {key: value for key, value in self._place.items() if key not in replaced}
        settings = resolve(kept, self._store.get("chosen", []), remembered | given)
        proposers.check(settings)
        if settings.task != kept["task"] and creation.find_task(settings) == self._archive.problem:
            settings = replace(settings, task=kept["task"])  # The same task, by another path.
        now = settings.to_json()
        for key in set(FIXED) - {"seed_file", "name"}:
            if now[key] != kept.get(key):
                raise UsageError(
                    f"This run's {key} is {kept.get(key)!r}, and cannot change. Start a new run."
                )
        return settings

    def _update_settings(self, options: Mapping[str, Any]) -> Settings:
        """Resolve the settings for this command, and keep them in the run for the next."""
        settings, given = self._resolve(options), _given(options)
        now = settings.to_json()
        self._place = {key: value for key in UNSTORED if (value := getattr(settings, key))}
        with self._store.transaction():
            kept, chosen = self._store.get("settings"), self._store.get("chosen", [])
            self._store.put("settings", now | {key: kept.get(key) for key in FIXED} | dict.fromkeys(PLACE))
            self._store.put("chosen", sorted({*chosen, *given} - set(PER_COMMAND)))
            if "prompts" in given:
                self._store.put("templates", prompting.read_overrides(user_path(given["prompts"])))
        return settings

    @contextlib.contextmanager
    def _executor(self, gpu: str, settings: Settings) -> Iterator[Executor]:
        problem, last = self._archive.problem, self._archive.machine
        attachments.restore(problem, self.folder)
        hidden, primary = [self.folder.resolve()], last.uuid if last else None
        with self._open_executor(problem, gpu, settings, hidden, primary) as executor:
            self._archive.move_to(executor.machine, executor.brief)
            log.info(text.machine_line(executor.machine, executor.brief))
            for warning in text.machine_warnings(executor.machine):
                log.warning(warning)
            yield executor

    @contextlib.contextmanager
    def _logged(self) -> Iterator[None]:
        handler, level = _LogFile(self.folder / "run.log", encoding="utf-8", errors="replace"), log.level
        handler.setFormatter(text.PlainFormatter("%(asctime)s %(message)s"))
        scope = threads.scope.get()
        handler.addFilter(lambda _: threads.scope.get() is scope)  # A suite's other runs log meanwhile.
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        try:
            yield
        finally:
            log.setLevel(level)
            log.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the line. If the disk is full, the archive's next write says so."""


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}
