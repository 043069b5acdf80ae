"""The LLM proposer: keeps several requests under way, and pauses while the endpoint is down."""

import logging
import math
import os
import random
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from ...evaluator.protocol import UsageError
from ...search.archive import Archive
from ...search.proposals import Proposer
from ...settings import Settings
from ...storage.records import Ticket
from ...support.threads import spawn
from ..agent import Spending, Study, spending
from . import bandit
from .client import REPLY_SECONDS, Client, Filtered, Reply
from .command import Command
from .defaults import NoModel, default_models, none_left
from .faults import Declined, Down, ModelRefused, Refused, TooLong
from .waste import Waste

TRIES = 5  # With nothing else to do, a run waits out this many pauses.
LONGEST_WAIT = 300  # Seconds. A longer pause is not waited out.
HEAD_START = 1.0  # Seconds. A refusal comes sooner than this, so a request that lasts was probably accepted.
MORE_ROOM = "Raise --max-reply-tokens, or lower --reasoning-effort."
log = logging.getLogger("evolve")


def available(settings: Settings) -> bool:
    return bool(settings.model_command or settings.base_url or os.getenv("OPENAI_API_KEY", "").strip())


def connect(settings: Settings, timeout: float = REPLY_SECONDS) -> Client | Command:
    if not available(settings):
        raise UsageError(
            "The LLM needs a key or an endpoint. Set OPENAI_API_KEY, or give --base-url or --model-command."
        )
    if settings.model_command:
        return Command(settings.model_command, timeout, settings.price)
    return Client(
        settings.base_url,
        os.getenv("OPENAI_API_KEY"),
        settings.max_reply_tokens,
        settings.temperature,
        timeout,
        settings.price,
        settings.reasoning_effort,
    )


@dataclass(frozen=True)
class _Request:
    ticket: Ticket
    model: str
    lean: bool  # Whether its prompt was shortened.


class Llm(Proposer):
    uses_model = True

    def __init__(self, archive: Archive, settings: Settings, evaluated: bool = True) -> None:
        """While its proposals are being `evaluated`, it sends no request as long as the queue is long."""
        settings = replace(settings, model=()) if settings.model_command else settings
        super().__init__(archive, settings)
        self.study, self.store, self.evaluated = Study(archive, settings), archive.store, evaluated
        self.client = connect(settings)
        self.models: tuple[str, ...] = ()  # Empty until the endpoint has listed its own.
        self.fallbacks: list[str] = []  # The defaults to try if the one in use is refused.
        self.listing: Future[list[str]] | None = None
        self.chance = random.Random(settings.random_seed)
        self.requests: dict[Future[Reply], _Request] = {}
        self.again: list[_Request] = []  # Those to send once more, which the endpoint did not take.
        self.waste = Waste()
        self.alone_since = math.inf  # When a request last started with no other under way.
        self.failures, self.paused_until, self.lean, self.stopped = 0, 0.0, False, False
        self.warned: set[str] = set()
        self.study.recover()
        try:
            self._use(list(settings.model) or default_models(self.client))
        except Down as fault:
            self._pause(fault)

    @property
    def pending(self) -> Collection[Future[Any]]:
        return [*self.requests, self.listing] if self.listing else self.requests

    @property
    def stuck(self) -> bool:
        return self.stopped or self.failures > 0

    @property
    def will_retry(self) -> bool:
        soon = self.paused_until < time.monotonic() + LONGEST_WAIT
        return not self.stopped and 0 < self.failures <= TRIES and soon

    def propose(self) -> bool:
        if self.stopped or time.monotonic() < self.paused_until or len(self.pending) >= self._room():
            return False
        if not self.models:
            self.listing = spawn(lambda: default_models(self.client))
            return False
        earlier = self.again.pop() if self.again else None
        ticket, lean = (earlier.ticket, earlier.lean) if earlier else (self.study.ask(self.lean), self.lean)
        model = bandit.choose(self.store, self.models, self.chance)
        if not self.requests:
            self.alone_since = time.monotonic()
        self.store.on_commit((kept := threading.Event()).set)
        self.requests[spawn(lambda: self._send(model, ticket, kept))] = _Request(ticket, model, lean)
        return True

    def limit_reached(self) -> str | None:
        spent = spending(self.archive)
        most_tokens, most_cost = self.settings.max_tokens_total, self.settings.max_cost
        if spent.tokens >= most_tokens:
            return f"{spent.tokens:,} tokens are spent, and --max-tokens-total is {most_tokens:,}"
        if most_cost and (spent.cost or 0) >= most_cost:
            return f"${spent.cost:.4g} is spent, and --max-cost is ${most_cost:g}"
        return None

    def collect(self) -> None:
        if self.listing and self.listing.done():
            self._receive_listing(self.listing)
        fault = None
        for future in [future for future in self.requests if future.done()]:
            try:
                self._receive(future, self.requests.pop(future))
            except UsageError as error:  # The other replies have been paid for too.
                fault = error
        if fault:
            self.stopped = True
            raise fault
        self._stop_if_wasteful()

    def close(self) -> None:
        self.client.close()

    def _use(self, models: list[str]) -> None:
        """All the models that the user named, or else the first of these defaults."""
        count = len(self.settings.model) or 1
        self.models, self.fallbacks = tuple(models[:count]), models[count:]
        cap = self.settings.max_tokens_total
        where = self.client.name and f" at {self.client.name}"
        log.info(f"Asking {', '.join(self.models)}{where}, for at most {cap:,} tokens.")

    def _send(self, model: str, ticket: Ticket, kept: threading.Event) -> Reply:
        """In a thread of its own. It waits for the ticket's commit, so a paid reply always has a ticket."""
        kept.wait()
        reply = self.client.complete(model, ticket.prompt)
        self.study.back_up(ticket.id, reply)
        return reply

    def _room(self) -> int:
        """How many requests may be under way. None while the queue is long: a later prompt knows more."""
        settings = self.settings
        if self.evaluated and self.archive.count_queued_without_tuner() > settings.concurrency:
            return 0
        room = 1 if self.failures or self._has_head_start() else settings.concurrency
        return min(room, self.waste.room(), _affordable(settings, spending(self.archive)))

    def _has_head_start(self) -> bool:
        """At the start and after a wasted request, one request goes a moment ahead of the rest."""
        if self.waste.answering or len(self.requests) > 1:
            return False
        sent = self.client.last_sent
        return sent < self.alone_since or time.monotonic() < sent + HEAD_START

    def _receive_listing(self, listing: Future[list[str]]) -> None:
        self.listing = None
        try:
            self._use(listing.result())
        except Down as fault:
            self._pause(fault)
        except NoModel as fault:
            self._do_without(fault)
        else:
            self._unpause()

    def _receive(self, future: Future[Reply], request: _Request) -> None:
        try:
            reply = future.result()
        except Down as fault:
            self._send_again(request)
            self._pause(fault)
        except ModelRefused as fault:
            if self.settings.model:
                raise
            self._send_again(request)
            self._try_next_default(request.model, fault)
        except TooLong as fault:
            self.made -= 1
            self._shorten_prompts(request, fault)
        except Declined as fault:
            self._record_refusal(request, fault)
        else:
            self._keep(reply, request.ticket)

    def _send_again(self, request: _Request) -> None:
        self.made -= 1
        self.again.append(request)

    def _try_next_default(self, refused: str, fault: ModelRefused) -> None:
        if self.stopped or refused not in self.models:  # Another request found that out first.
            return
        self._unpause()
        if self.fallbacks:
            log.warning(f"{refused} cannot be used: {str(fault).splitlines()[0]}")
            self._use(self.fallbacks)
            self.waste = Waste()
        else:
            self._do_without(none_left(fault))

    def _do_without(self, fault: NoModel) -> None:
        self.stopped, self.trouble = True, None
        if "llm" in self.settings.proposers or not self.evaluated:
            raise fault
        log.warning(f"{fault}\nThe tuner searches alone.")

    def _shorten_prompts(self, request: _Request, fault: TooLong) -> None:
        if request.lean:
            raise UsageError(
                f"Even a short prompt does not fit {request.model}: {fault} Use a longer context."
            ) from None
        self._warn_once(
            f"The prompt does not fit {request.model}, so prompts now hold little but the parent."
        )
        self.lean = True

    def _record_refusal(self, request: _Request, fault: Declined) -> None:
        self._unpause()
        with self.store.transaction():
            self.study.give_up(request.ticket, request.model, f"the request was declined: {fault}")
            if isinstance(fault, Filtered):
                self.study.charge(request.ticket.id, fault.reply)
        self._warn_once(f"A request to {request.model} was declined", f": {fault}")
        remedy = f"Check {self.client.option} and its options, with `evolve doctor`."
        lasting = Refused(f"Requests to {request.model} keep being refused: {fault}\n{remedy}")
        self.waste.add(request.model, lasting, fault.attempts)

    def _keep(self, reply: Reply, ticket: Ticket) -> None:
        self._unpause()
        self.study.keep(ticket.id, reply)
        model = reply.model
        if reply.cut_short:
            advice = f" cut short, at {reply.output_tokens:,} tokens. {MORE_ROOM}"
            self._warn_once(f"A reply from {model} was", advice)
            self.waste.add(model, UsageError(f"The replies from {model} keep being{advice}"))
        elif not reply.text.strip():
            remedy = f"Change {self.client.option}."
            self.waste.add(model, UsageError(f"The replies from {model} keep being empty. {remedy}"))
        else:
            self.waste.clear(model)
        if reply.cost is None and self.settings.max_cost:
            raise UsageError(f"--max-cost needs the price of {model}, which is not known. Give --price.")

    def _stop_if_wasteful(self) -> None:
        """A lasting refusal ends the run. Useless replies end only the spending, and the tuner goes on."""
        if self.stopped or self.requests or not (fault := self.waste.lasting()):
            return
        self.stopped, self.trouble = True, str(fault)
        if isinstance(fault, Refused):
            raise fault
        log.warning(f"The LLM stops. {fault}")

    def _warn_once(self, warning: str, detail: str = "") -> None:
        if warning not in self.warned:
            self.warned.add(warning)
            log.warning(warning + detail)

    def _pause(self, fault: Down) -> None:
        now = time.monotonic()
        if now >= self.paused_until:  # Requests that fail together are one failure.
            self.failures += 1
            if self.failures == 1:
                log.warning(f"The endpoint is down, so the LLM pauses: {fault}")
        wait = min(60.0, 2.0 ** min(self.failures - 2, 6))
        self.paused_until = max(self.paused_until, now + max(wait, fault.retry_after or 0))
        self.trouble = f"The endpoint stays down: {str(fault).rstrip('.')}. Check it, and --base-url."

    def _unpause(self) -> None:
        if self.failures:
            log.info("The endpoint answers again.")
        self.failures, self.trouble = 0, None


def _affordable(settings: Settings, spent: Spending) -> int:
    """Requests of the usual size that reach the nearest cap. The last may pass it."""
    usual = spent.tokens / spent.replies if spent.tokens else 8000
    left = (settings.max_tokens_total - spent.tokens) / usual
    if settings.max_cost and spent.cost != 0:
        left = min(left, (settings.max_cost / spent.cost - 1) * spent.replies if spent.cost else 1)
    return math.ceil(left)
