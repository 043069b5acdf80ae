"""One prompt to an OpenAI-compatible endpoint: its reply, or the kind of fault that kept it from coming."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit

from ..evaluator.protocol import Json, UsageError
from ..replies import clean
from .prices import list_price

__all__ = ["Client", "Declined", "Down", "Refused", "Reply", "TooLong"]

DEFAULT_URL = "https://api.openai.com/v1"
MAX_BODY_BYTES = 32_000_000
MAX_ADAPTATIONS = 6
CHARACTERS_PER_TOKEN = 3.5  # Of code.

# Endpoints agree on no status or code for these faults, so their words decide.
NO_CREDIT = re.compile(r"insufficient.quota|credit balance|billing.(hard|not)|usage limits|limit: 0\b")
BAD_KEY = re.compile(r"api.key.(not valid|invalid|expired)|(invalid|incorrect|valid).(x.)?api.key")
NO_MODEL = re.compile(r"model.not.(found|exist)|(invalid|unknown|not a valid|not a chat) model|no endpoints")
MODERATED = re.compile(r"moderation|flagged|content.(filter|policy)|guardrail")
TOO_LONG = re.compile(
    r"context.(length|window|size|limit)|input token count|prompt is too long|request.too.large"
)
ROOM_FOR_REPLY = re.compile(r"max_(completion_|new_)?tokens|(the|for) (completion|output)|output tokens")
CHECK_URL = "Check --base-url, which usually ends in /v1."


class Refused(UsageError):
    """No request will work until the user changes something."""


class Down(Exception):
    """The same request may work later: in `retry_after` seconds, where the endpoint says."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class TooLong(Exception):
    """The prompt does not fit in the model's context."""


class Declined(Exception):
    """This request will not be answered, but another may."""


@dataclass(frozen=True)
class Reply:
    text: str
    model: str  # As it was asked for.
    input_tokens: int
    output_tokens: int  # Reasoning included.
    cost: float | None  # Dollars.
    cut_short: bool


@dataclass(frozen=True)
class _Manner:
    """How one model wants to be asked, as learnt from what it refused."""

    limit: int
    temperature: float | None
    limit_names: tuple[str, ...] = ("max_tokens", "max_completion_tokens")  # Those not yet refused.
    crowded: float = math.inf  # A prompt this long leaves less than `limit`, and gets whatever is left.

    def parameters(self, prompt: str) -> Json:
        limit = dict.fromkeys(self.limit_names[:1], self.limit) if len(prompt) < self.crowded else {}
        return limit | ({} if self.temperature is None else {"temperature": self.temperature})

    def adapted(self, prompt: str, words: str) -> _Manner | None:
        sent = self.parameters(prompt)
        name = next((name for name in self.limit_names if name in sent), None)
        lower = [n for n in map(int, re.findall(r"(?<![\w.-])\d{4,7}\b", words)) if 1000 <= n < self.limit]
        if TOO_LONG.search(words):
            window = re.search(r"context length (?:is|of) (\d{1,9})", words)
            crowded = 0 if window and int(window[1]) <= self.limit else len(prompt)
            return replace(self, crowded=crowded) if name and ROOM_FOR_REPLY.search(words) else None
        if "temperature" in sent and "temperature" in words:
            return replace(self, temperature=None)
        if name and (name in words or "maxoutputtokens" in words):
            return (
                replace(self, limit=max(lower)) if lower else replace(self, limit_names=self.limit_names[1:])
            )
        return None


@dataclass(frozen=True)
class _Response:
    status: int
    headers: Mapping[str, str]
    text: str
    body: Any  # None unless the text is JSON.


class Client:
    """Threads can share one. `price` is in dollars for a million input and a million output tokens."""

    def __init__(
        self,
        base_url: str | None,
        api_key: str | None,
        max_reply_tokens: int = 16000,
        temperature: float | None = None,
        timeout: float = 600,
        price: tuple[float, float] | None = None,
    ) -> None:
        self._url = (base_url or os.environ.get("OPENAI_BASE_URL") or DEFAULT_URL).strip()
        self._name = re.sub(r"[^/]*@|\?.*", "", self._url)  # Without any password.
        self._key, self._timeout, self._price = (api_key or "").strip(), timeout, price
        self._first_manner = _Manner(max_reply_tokens, temperature)
        self._manners: dict[str, _Manner] = {}
        self._lock = threading.Lock()
        self._sdk: Any = None

    def complete(self, model: str, prompt: str) -> Reply:
        """Never waits to try again: that is for the caller, who has other work to do meanwhile."""
        prompt, manner = clean(prompt), self._manners.get(model, self._first_manner)
        request = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        for _ in range(MAX_ADAPTATIONS + 1):
            response = self._send(self._api().chat.completions.create, request | manner.parameters(prompt))
            if not (error := _error(response)):
                self._manners[model] = manner
                return self._reply(model, prompt, response.body)
            status, _, words = error
            if status not in (400, 422) or not (adapted := manner.adapted(prompt, words)):
                break
            manner = adapted
        assert error
        raise self._fault(response, *error)

    def models(self) -> list[str]:
        """Raises `Refused` for a bad key or URL, and `Down` where nothing answers."""
        response = self._send(self._api().models.list, {})
        if (error := _error(response)) and (response.status == 401 or BAD_KEY.search(error[2])):
            raise self._fault(response, *error)
        listed = response.body if isinstance(response.body, list) else _at(response.body, "data")
        names = [_at(entry, "id") for entry in listed] if isinstance(listed, list) else []
        return [self._hide(name) for name in names if isinstance(name, str)]

    def _api(self) -> Any:
        import openai

        if not re.fullmatch(r"[ -~]*", self._key):
            raise Refused("The API key holds a character that no key has. Set OPENAI_API_KEY again.")
        if not _is_url(self._url):
            raise Refused(self._say(f"{self._name} is not an http:// or https:// URL. {CHECK_URL}"))
        with self._lock:
            self._sdk = self._sdk or openai.OpenAI(
                base_url=self._url.rstrip("/").removesuffix("/chat/completions"),
                api_key=self._key or "unsent",
                timeout=openai.Timeout(self._timeout, connect=min(self._timeout, 10)),
                max_retries=0,
            )
        return self._sdk.with_streaming_response

    def _send(self, call: Callable[..., Any], request: Json) -> _Response:
        import openai

        headers = {} if self._key else {"Authorization": openai.Omit()}
        deadline, data = time.monotonic() + self._timeout, bytearray()
        try:
            with call(**request, extra_headers=headers) as response:
                for piece in response.iter_bytes():  # Keep-alive spaces would hold off a plain timeout.
                    data += piece
                    if time.monotonic() > deadline or len(data) > MAX_BODY_BYTES:
                        raise TimeoutError("its answer did not end")
        except openai.APIStatusError as error:
            response, data = error.response, bytearray(error.response.content)
        except Exception as error:  # noqa: BLE001 (a body that breaks off raises the transport's own errors)
            cause = str(error.__cause__ or error) or type(error).__name__
            raise Down(self._say(f"No reply from {self._name}: {cause}. Check that it is running.")) from None
        text, body = data.decode("utf-8-sig", errors="replace"), None
        with contextlib.suppress(ValueError, RecursionError):
            body = json.loads(text)
        return _Response(response.status_code, response.headers, text, body)

    def _reply(self, model: str, prompt: str, body: Json) -> Reply:
        choice = _at(body, "choices", 0)
        message, finish = _at(choice, "message"), str(_at(choice, "finish_reason")).lower()
        text, usage = _text(_at(message, "content")), body.get("usage")
        if (refusal := _at(message, "refusal")) or finish.startswith("content_filter"):
            raise Declined(self._say(f"{model} declined to answer: {refusal or finish}"))
        thoughts = _text(_at(message, "reasoning_content") or _at(message, "reasoning"))
        counted = _count(usage, "prompt_tokens")
        read = counted or math.ceil(len(prompt) / CHARACTERS_PER_TOKEN)
        # Gemini counts reasoning in the total alone.
        written = max(_count(usage, "completion_tokens"), counted and _count(usage, "total_tokens") - counted)
        written = written or math.ceil(len(text + thoughts) / CHARACTERS_PER_TOKEN)
        if self._price:
            cost: float | None = (read * self._price[0] + written * self._price[1]) / 1e6
        elif (cost := _number(_at(usage, "cost"))) is None:
            cost = list_price(model, read, written, _count(usage, "prompt_tokens_details", "cached_tokens"))
        cut_short = finish in ("length", "max_tokens", "model_length", "abort")
        return Reply(self._hide(text), model, read, written, cost, cut_short)

    def _fault(self, response: _Response, status: int, message: str, words: str) -> Exception:
        said = self._say(f"{self._name} answered {status}: {message}")
        if status == 402 or NO_CREDIT.search(words):
            return Refused(f"{said}\nThe account has no credit for this model. Add some, or change --model.")
        if status == 401 or BAD_KEY.search(words):
            return Refused(f"{said}\nSet OPENAI_API_KEY to a key for this endpoint.")
        if status == 413 or TOO_LONG.search(words):
            return TooLong(said)
        if status in (408, 409, 425, 429) or status >= 500:
            return Down(said, _retry_after(response.headers, words))
        if MODERATED.search(words):
            return Declined(said)
        if NO_MODEL.search(words) or (status == 404 and response.body and "model" in words):
            return Refused(f"{said}\nThe endpoint does not serve this model. Check --model.")
        if status in (403, 407):
            return Refused(f"{said}\nCheck that OPENAI_API_KEY may use this model, from this network.")
        if status in (404, 405, 410) or 300 <= status < 400:
            return Refused(f"{said}\n{CHECK_URL}")
        if status < 300 or response.body is None:
            return Down(f"{said}\nThat is no completion. If it lasts: {CHECK_URL}")
        return Declined(said)

    def _hide(self, text: str) -> str:
        """A stand-in such as `EMPTY` or `x` is no secret, and hiding it would break the program."""
        stand_in = re.fullmatch(r"[A-Za-z]{0,7}|\d{0,7}", self._key)
        return clean(text) if stand_in else clean(text).replace(self._key, "***")

    def _say(self, text: str) -> str:
        """One short line that is safe to print and to store."""
        text = re.sub(rf"\b{re.escape(self._key)}\b", "***", self._hide(text)) if self._key else clean(text)
        line = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
        return line if len(line) <= 400 else line[:400] + "..."


def _error(response: _Response) -> tuple[int, str, str] | None:
    """The status, the message for a person, and all the words to tell the fault by. None for a completion."""
    body = _at(response.body, 0) or response.body  # Gemini sends a list of one.
    error = _at(body, "error") or _at(body, "choices", 0, "error")
    status, broke_off = response.status, _at(body, "choices", 0, "finish_reason") == "error"
    if status < 300:
        if error or broke_off:  # OpenRouter sends its 200 before it knows.
            code = str(_at(error, "code"))
            status = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
        elif isinstance(response.body, dict) and "choices" in response.body:
            return None
    error = error or body or response.text or "nothing"
    message = _at(error, "message") or _at(error, "detail") or error
    return status, str(message), "" if status < 300 else str(error)[:10_000].lower()


def _retry_after(headers: Mapping[str, str], words: str) -> float | None:
    in_words = re.search(r"(?:retry|try again) in ([\d.]+)s", words)  # Gemini sends no header.
    value = headers.get("retry-after") or (in_words[1] if in_words else "")
    with contextlib.suppress(ValueError, OverflowError):
        date = parsedate_tz(value)
        return _number(max(mktime_tz(date) - time.time(), 0.0) if date else float(value))
    return None


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        sound = parts.hostname and parts.hostname.encode("idna") and parts.port != 0 and url.isprintable()
    except ValueError:
        return False
    return bool(sound) and parts.scheme in ("http", "https") and " " not in url


def _at(value: Any, *path: str | int) -> Any:
    """What lies at a path in JSON of any shape, or None."""
    for step in path:
        try:
            value = None if isinstance(value, str) else value[step]
        except (LookupError, TypeError):
            return None
    return value


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = (_at(part, "text") if _at(part, "type") in ("text", "output_text") else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e12 else None


def _count(usage: Any, *path: str) -> int:
    return int(_number(_at(usage, *path)) or 0)
