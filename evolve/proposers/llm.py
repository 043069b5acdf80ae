"""The LLM proposer: keeps several requests under way, and pauses while the endpoint is down."""

from __future__ import annotations

import logging
import math
import os
import random
import threading
import time
from concurrent.futures import Future

from ..evaluator.protocol import UsageError
from ..records import Ticket
from ..settings import Settings
from ..study import Spending, Study, spending
from ..threads import spawn
from . import bandit, inbox
from .client import Client, Declined, Down, Reply, TooLong

DEFAULT_MODEL = "gpt-5-mini"
TRIES, LONGEST_WAIT = 5, 300  # With nothing else to do, a run waits out so many pauses, of so many seconds.
log = logging.getLogger("evolve")


def available(settings: Settings) -> bool:
    return bool(settings.base_url or os.getenv("OPENAI_API_KEY", "").strip())


def connect(settings: Settings, timeout: float = 600) -> Client:
    if not available(settings):
        raise UsageError("The LLM needs a key or an endpoint. Set OPENAI_API_KEY, or give --base-url.")
    key = os.getenv("OPENAI_API_KEY", "").strip() or None
    return Client(
        settings.base_url, key, settings.max_reply_tokens, settings.temperature, timeout, settings.price
    )


def models(settings: Settings) -> tuple[str, ...]:
    """Unless the user names one: a server's only model, or the default. Raises `Down`."""
    if settings.model:
        return settings.model
    served = connect(settings, timeout=10).models() if settings.base_url else []
    return (served[0] if len(served) == 1 else DEFAULT_MODEL,)


class Llm:
    name, share = "llm", 1.0

    def __init__(self, study: Study, settings: Settings, evaluated: bool = True) -> None:
        """Unless its proposals are being `evaluated`, it does not mind how long the queue is."""
        self.study, self.store, self.settings, self.evaluated = study, study.store, settings, evaluated
        self.client = connect(settings)
        self.models: tuple[str, ...] = ()
        self.chance = random.Random(settings.random_seed)
        self.made = 0
        self.trouble: str | None = None
        self.under_way: dict[Future[Reply], tuple[Ticket, str, bool]] = {}  # The model, and if it is lean.
        self.again: list[tuple[Ticket, bool]] = []  # Those that found the endpoint down.
        self.failures, self.paused_until, self.lean = 0, 0.0, False
        inbox.recover(study)
        self._find_models()

    def _find_models(self) -> bool:
        try:
            self.models = models(self.settings)
        except Down as fault:
            self._pause(fault)
            return False
        endpoint, cap = self.settings.to_json()["base_url"] or "OpenAI", self.settings.max_tokens_total
        log.info(f"Asking {', '.join(self.models)} at {endpoint}, for at most {cap:,} tokens.")
        return True

    @property
    def stuck(self) -> bool:
        return self.failures > 0

    @property
    def will_return(self) -> bool:
        return 0 < self.failures <= TRIES and self.paused_until < time.monotonic() + LONGEST_WAIT

    def propose(self, hungry: bool) -> bool:
        if time.monotonic() < self.paused_until or len(self.under_way) >= self._room():
            return False
        if not self.models and not self._find_models():
            return False
        ticket, lean = self.again.pop() if self.again else (self.study.ask(self.lean), self.lean)
        model = bandit.choose(self.store, self.models, self.chance)
        self.store.on_commit((kept := threading.Event()).set)
        self.under_way[spawn(lambda: self._request(model, ticket, kept))] = ticket, model, lean
        self.made += 1
        return True

    def _request(self, model: str, ticket: Ticket, kept: threading.Event) -> Reply:
        """In a thread of its own. Nothing is paid for until the ticket is `kept`."""
        kept.wait()
        reply = self.client.complete(model, ticket.prompt)
        inbox.put(self.store, ticket.id, reply)
        return reply

    def _room(self) -> int:
        """How many requests may be under way. None while the queue is long: a later prompt knows more."""
        settings, spent = self.settings, spending(self.study.archive)
        room = 1 if self.failures else settings.concurrency
        queued = "SELECT count(*) FROM candidates WHERE status = 'queued' AND origin != 'tuner'"
        if self.evaluated and self.store.value(queued) > settings.concurrency:
            return 0
        return min(room, _affordable(settings, spent))

    def collect(self) -> None:
        fault = None
        for request in [request for request in self.under_way if request.done()]:
            ticket, model, lean = self.under_way.pop(request)
            try:
                self._receive(request, ticket, model, lean)
            except UsageError as error:  # The other replies have been paid for too.
                fault = error
        if fault:
            raise fault

    def _receive(self, request: Future[Reply], ticket: Ticket, model: str, lean: bool) -> None:
        try:
            reply = request.result()
        except Down as fault:
            self.made -= 1
            self.again.append((ticket, lean))
            self._pause(fault)
        except TooLong as fault:
            self.made -= 1
            if lean:
                raise UsageError(
                    f"Even a short prompt does not fit {model}: {fault} Use a longer context."
                ) from None
            if not self.lean:
                log.warning(f"The prompt does not fit {model}, so prompts now hold little but the parent.")
            self.lean = True
        except Declined as fault:
            self.study.give_up(ticket, model, f"the endpoint declined the request: {fault}")
        else:
            self._keep(reply, ticket, model)

    def _keep(self, reply: Reply, ticket: Ticket, model: str) -> None:
        if self.failures:
            log.info("The endpoint answers again.")
        self.failures, self.trouble = 0, None
        inbox.keep(self.study, ticket.id, reply)
        if reply.cost is None and self.settings.max_cost:
            raise UsageError(f"--max-cost needs the price of {model}, which is not known. Give --price.")

    def _pause(self, fault: Down) -> None:
        now = time.monotonic()
        if now >= self.paused_until:  # Requests that fail together are one failure.
            self.failures += 1
            if self.failures == 1:
                log.warning(f"The endpoint is down, so the LLM pauses: {fault}")
        wait = min(60.0, 2.0 ** min(self.failures - 2, 6))
        self.paused_until = max(self.paused_until, now + max(wait, fault.retry_after or 0))
        self.trouble = f"The endpoint stays down: {str(fault).rstrip('.')}. Check it, and --base-url."


def _affordable(settings: Settings, spent: Spending) -> int:
    """Requests of the usual size that reach the nearest cap. The last may pass it."""
    usual = spent.tokens / spent.replies if spent.tokens else 8000
    left = (settings.max_tokens_total - spent.tokens) / usual
    if settings.max_cost and spent.cost != 0:
        left = min(left, (settings.max_cost / spent.cost - 1) * spent.replies if spent.cost else 1)
    return math.ceil(left)
