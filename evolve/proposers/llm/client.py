"""One prompt to an OpenAI-compatible endpoint: its reply, or the kind of fault that kept it from coming."""

import contextlib
import json
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ...evaluator.protocol import Json
from ...programs.replies import clean
from . import faults
from .faults import CHECK_URL, ApiError, Declined, Down, Refused, TooLong
from .parameters import Parameters
from .prices import billed, given_price, list_price
from .responses import Response, at, number

DEFAULT_URL = "https://api.openai.com/v1"
REPLY_TOKENS = 64_000  # Reasoning counts towards the limit, and only the tokens that are used are paid for.
REPLY_SECONDS = 3600.0  # Enough for that many tokens at 18 a second.
LISTING_SECONDS = 10.0
MAX_BODY_BYTES = 32_000_000
MAX_ADAPTATIONS = 6
CHARACTERS_PER_TOKEN = 3.5  # Of code.
log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Reply:
    text: str
    model: str  # As it was asked for.
    input_tokens: int
    output_tokens: int  # Reasoning included.
    cost: float | None  # Dollars.
    cut_short: bool


class Filtered(Declined):
    """The model or a content filter withheld a reply, whose tokens are billed all the same."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message)
        self.reply = reply


class Client:
    """Threads can share one. `price` is in dollars for a million input and a million output tokens."""

    option = "--model"  # Which a message tells the user to check.

    def __init__(
        self,
        base_url: str | None,
        api_key: str | None,
        max_reply_tokens: int | None = None,
        temperature: float | None = None,
        timeout: float = REPLY_SECONDS,
        price: tuple[float, float] | None = None,
        reasoning_effort: str | None = None,
    ) -> None:
        self._url = (base_url or os.environ.get("OPENAI_BASE_URL") or DEFAULT_URL).strip()
        self.name = re.sub(r"[^/]*@|\?.*", "", self._url)  # Without any password.
        self.last_sent = -math.inf  # When the latest request for a completion left, by `time.monotonic`.
        self._key, self._timeout, self._price = (api_key or "").strip(), timeout, price
        self._given = Parameters(max_reply_tokens or REPLY_TOKENS, temperature, reasoning_effort)
        self._learnt: dict[str, Parameters] = {}
        self._lock = threading.Lock()
        self._sdk: Any = None

    def complete(self, model: str, prompt: str) -> Reply:
        """Never waits to try again: that is for the caller, who has other work to do meanwhile."""
        prompt, parameters = clean(prompt), self._learnt.get(model, self._given)
        request = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        create, attempts = self._api().chat.completions.create, 0
        while True:
            self.last_sent, attempts = time.monotonic(), attempts + 1
            response = self._send(create, request | parameters.to_send(prompt), self._timeout)
            if not (error := faults.read_error(response)):
                self._learn(model, parameters)
                return self._reply(model, prompt, response.body)
            if attempts > MAX_ADAPTATIONS or not (adapted := parameters.adapted(prompt, error)):
                raise self._fault(error, attempts)
            parameters = adapted

    def models(self) -> list[str] | None:
        """The listed models that are not shut down, or None where there is no list to read.

        Raises `Refused` for a bad key or URL, and `Down` where the list may come later.
        """
        response = self._send(self._api().models.list, {}, min(self._timeout, LISTING_SECONDS))
        if error := faults.read_error(response):
            may_not_list = "api.model.read" in error.words  # A restricted OpenAI key may still use models.
            if error.temporary or error.has(faults.BAD_KEY) or (error.status == 401 and not may_not_list):
                fault = self._fault(error)
                raise Down(str(fault)) if isinstance(fault, TooLong) else fault
        listed = response.body if isinstance(response.body, list) else at(response.body, "data")
        if response.status >= 300 or not isinstance(listed, list):
            return None
        names = [at(entry, "id") for entry in listed if not _is_shut_down(entry)]
        return list(dict.fromkeys(self._hide(name) for name in names if isinstance(name, str)))

    def close(self) -> None:
        """A request that is under way ends with its thread, and cannot be called back."""

    def _learn(self, model: str, parameters: Parameters) -> None:
        with self._lock:
            if self._learnt.get(model, self._given).reasoning_effort and not parameters.reasoning_effort:
                log.warning(f"{model} takes no --reasoning-effort, so it is asked without.")
            self._learnt[model] = parameters

    def _api(self) -> Any:
        import openai

        if not re.fullmatch(r"[ -~]*", self._key):
            raise Refused("The API key holds a character that no key has. Set OPENAI_API_KEY again.")
        if not _is_url(self._url):
            raise Refused(self._say(f"{self.name} is not an http:// or https:// URL. {CHECK_URL}"))
        url = urlsplit(self._url)
        path = url.path.rstrip("/").removesuffix("/chat/completions")
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        is_azure = "api-version" in query  # Its versioned API takes the key in a header of its own.
        with self._lock:
            self._sdk = self._sdk or openai.OpenAI(
                base_url=url._replace(path=path, query="", fragment="").geturl(),
                default_query=query,
                default_headers={"api-key": self._key} if is_azure and self._key else None,
                api_key=self._key or "unsent",
                max_retries=0,
            )
        return self._sdk.with_streaming_response

    def _send(self, call: Callable[..., Any], request: Json, seconds: float) -> Response:
        import openai

        headers = {} if self._key else {"Authorization": openai.Omit()}
        timeout = openai.Timeout(seconds, connect=min(seconds, 10))
        deadline, data = time.monotonic() + seconds, bytearray()
        try:
            with call(**request, extra_headers=headers, timeout=timeout) as response:
                for piece in response.iter_bytes():  # Keep-alive spaces would hold off a plain timeout.
                    data += piece
                    if time.monotonic() > deadline or len(data) > MAX_BODY_BYTES:
                        raise TimeoutError("its answer did not end")
        except openai.APIStatusError as error:
            response, data = error.response, bytearray(error.response.content)
        except Exception as error:  # noqa: BLE001 (a body that breaks off raises the transport's own errors)
            cause = str(error.__cause__ or error) or type(error).__name__
            raise Down(self._say(f"No reply from {self.name}: {cause}. Check that it is running.")) from None
        text, body = data.decode("utf-8-sig", errors="replace"), None
        with contextlib.suppress(ValueError, RecursionError):
            body = json.loads(text)
        return Response(response.status_code, response.headers, text, body)

    def _reply(self, model: str, prompt: str, body: Json) -> Reply:
        choice = at(body, "choices", 0)
        message, finish = at(choice, "message"), str(at(choice, "finish_reason")).lower()
        text, usage = _text(at(message, "content")), body.get("usage")
        thoughts = _text(at(message, "reasoning_content") or at(message, "reasoning"))
        counted = _count(usage, "prompt_tokens")
        read = counted or estimated_tokens(prompt)
        # Gemini counts reasoning in the total alone.
        written = max(_count(usage, "completion_tokens"), counted and _count(usage, "total_tokens") - counted)
        written = written or estimated_tokens(text + thoughts)
        if self._price:
            cost: float | None = given_price(self._price, read, written)
        elif (cost := billed(usage)) is None:
            cost = list_price(model, read, written, _count(usage, "prompt_tokens_details", "cached_tokens"))
        cut_short = finish in ("length", "max_tokens", "model_length", "abort")
        reply = Reply(self._hide(text), model, read, written, cost, cut_short)
        if (refusal := at(message, "refusal")) or finish.startswith("content_filter"):
            raise Filtered(self._say(f"{model} declined to answer: {refusal or finish}"), reply)
        return reply

    def _fault(self, error: ApiError, attempts: int = 1) -> Exception:
        said = self._say(f"{self.name} answered {error.status}: {error.message}")
        return faults.fault(error, said, attempts)

    def _hide(self, text: str) -> str:
        """A stand-in such as `EMPTY` or `x` is no secret, and hiding it would break the program."""
        stand_in = re.fullmatch(r"[A-Za-z]{0,7}|\d{0,7}", self._key)
        return clean(text) if stand_in else clean(text).replace(self._key, "***")

    def _say(self, text: str) -> str:
        """One short line that is safe to print and to store."""
        text = re.sub(rf"\b{re.escape(self._key)}\b", "***", self._hide(text)) if self._key else clean(text)
        line = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
        return line if len(line) <= 400 else line[:400] + "..."


def estimated_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARACTERS_PER_TOKEN)


def _is_shut_down(entry: Any) -> bool:
    """OpenAI gives a model's last day as `shutdown_date`, and OpenRouter as `expiration_date`."""
    try:
        day = date.fromisoformat(str(at(entry, "shutdown_date") or at(entry, "expiration_date"))[:10])
    except ValueError:
        return False
    return day <= datetime.now(UTC).date()


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        sound = parts.hostname and parts.hostname.encode("idna") and parts.port != 0 and url.isprintable()
    except ValueError:
        return False
    return bool(sound) and parts.scheme in ("http", "https") and " " not in url


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = (at(part, "text") if at(part, "type") in ("text", "output_text") else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _count(usage: Any, *path: str) -> int:
    return int(number(at(usage, *path)) or 0)
