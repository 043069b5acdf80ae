"""Sorts an endpoint's errors by what the caller should do about them.

The status and the documented error codes decide where they can. The status alone cannot: a 429 may be a rate
limit or an empty account. Words are matched for the endpoints that send no code, such as Gemini and Ollama.
"""

import contextlib
import re
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz

from ...evaluator.protocol import UsageError
from .responses import Response, at, number

CHECK_URL = "Check --base-url, which usually ends in /v1."


class Refused(UsageError):
    """No request will work until the user changes something."""


class ModelRefused(Refused):
    """This model cannot be used, but another may."""


class Down(Exception):
    """The same request may work later: in `retry_after` seconds, where the endpoint says."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class TooLong(Exception):
    """The prompt does not fit in the model's context."""


class Declined(Exception):
    """This request will not be answered, but another may. It took `attempts` HTTP requests to find out."""

    def __init__(self, message: str, attempts: int = 1) -> None:
        super().__init__(message)
        self.attempts = attempts


@dataclass(frozen=True)
class Cause:
    """A known cause of errors: its codes, and a pattern for the endpoints that send none of them."""

    codes: set[str]
    words: str


NO_CREDIT = Cause(
    {
        "insufficient_quota",
        "credit_balance_exhausted",
        "organization_usage_limit_exceeded",
        "organization_spend_limit_exceeded",
        "project_spend_limit_exceeded",
        "api_key_spend_limit_exceeded",
        "billing_hard_limit_reached",
        "billing_not_active",
        "enforced_spend_limit_reached",
        "openrouter_key_limit",
        "openrouter_guardrail_budget",
        "openrouter_workspace_budget",
    },
    r"insufficient.quota|credit balance|usage limits|limit: 0\b",
)
CREDIT_RESERVED = Cause({"openrouter_in_flight_budget"}, "in_flight_budget_exhausted")
BAD_KEY = Cause(
    {"invalid_api_key", "authentication_error"},
    r"api.key.(not valid|invalid|expired)|(invalid|incorrect|valid).(x.)?api.key",
)
NO_MODEL = Cause(
    {"model_not_found", "model_decommissioned", "deploymentnotfound"},
    r"model.not.(found|exist)|(invalid|unknown|not a valid|not a chat) model|no endpoints"
    r"|model\b.{0,80}\b(has been|was|is) (deprecated|shut down|retired)",
)
MODERATED = Cause(
    {"content_filter", "content_policy_violation"}, r"moderation|flagged|content.(filter|policy)|guardrail"
)
TOO_LONG = Cause(
    {"context_length_exceeded", "request_too_large"},
    r"context.(length|window|size|limit)|input token count|prompt is too long|request.too.large",
)
UNKNOWN_PARAMETER = Cause(
    {"unsupported_parameter", "unknown_parameter"}, r"(unsupported|unknown) parameter|unrecognized request"
)
OUT_OF_TOKENS = Cause({"max_tokens_exceeded"}, "output limit was reached")


@dataclass(frozen=True)
class ApiError:
    response: Response
    status: int  # The error's own, where it came inside a 200.
    message: str
    codes: set[str]
    words: str  # The whole error, in lower case.

    def has(self, cause: Cause) -> bool:
        return bool(self.codes & cause.codes or re.search(cause.words, self.words))

    @property
    def temporary(self) -> bool:
        if self.status == 402:  # OpenRouter reserves credit for the requests under way, and later frees it.
            return self.has(CREDIT_RESERVED) or "retry-after" in self.response.headers
        return self.status in (408, 409, 425, 429) or (self.status >= 500 and self.status != 501)

    @property
    def retry_after(self) -> float | None:
        in_words = re.search(r"(?:retry|try again) in ([\d.]+)s", self.words)  # Gemini sends no header.
        value = self.response.headers.get("retry-after") or (in_words[1] if in_words else "")
        with contextlib.suppress(ValueError, OverflowError):
            date = parsedate_tz(value)
            return number(max(mktime_tz(date) - time.time(), 0.0) if date else float(value))
        return None


def read_error(response: Response) -> ApiError | None:
    """None for a completion."""
    body = at(response.body, 0) or response.body  # Gemini sends a list of one.
    error = at(body, "error") or at(body, "choices", 0, "error")
    status, broke_off = response.status, at(body, "choices", 0, "finish_reason") == "error"
    if status < 300:
        if error or broke_off:  # OpenRouter sends its 200 before it knows.
            code = str(at(error, "code"))
            status = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
        elif isinstance(response.body, dict) and "choices" in response.body:
            return None
    error = error or body or response.text or "nothing"
    message = str(at(error, "message") or at(error, "detail") or error)
    if status < 300:  # Some other page, whose words say nothing about the request.
        return ApiError(response, status, message, set(), "")
    places = [("code",), ("type",), ("metadata", "limit_source"), ("details", "error_code")]
    codes = {str(at(error, *place)).lower() for place in places}
    return ApiError(response, status, message, codes, str(error)[:10_000].lower())


def fault(error: ApiError, said: str, attempts: int = 1) -> Exception:
    """The exception to raise. `said` is the error as it is safe to show, to which this adds the remedy."""
    status = error.status
    if status == 402 and error.temporary:
        return Down(said, error.retry_after)
    if status == 402 or error.has(NO_CREDIT):
        return Refused(f"{said}\nThe account has no credit for this model. Add some, or change --model.")
    if status == 401 or error.has(BAD_KEY):
        return Refused(f"{said}\nSet OPENAI_API_KEY to a key for this endpoint.")
    if status == 413 or error.has(TOO_LONG):
        return TooLong(said)
    if error.temporary:
        return Down(said, error.retry_after)
    if error.has(MODERATED):
        return Declined(said, attempts)
    if error.has(NO_MODEL) or (status in (403, 404, 410) and error.response.body and "model" in error.words):
        return ModelRefused(f"{said}\nThe endpoint does not serve this model to this key. Check --model.")
    if status in (403, 407):
        return Refused(f"{said}\nCheck that OPENAI_API_KEY may use this model, from this network.")
    if status in (404, 405, 410, 501) or 300 <= status < 400:
        return Refused(f"{said}\n{CHECK_URL}")
    if status < 300:
        return Down(f"{said}\nThat is no completion. If it lasts: {CHECK_URL}")
    if re.search(r"reasoning.effort", error.words):
        return Refused(f"{said}\nGive a --reasoning-effort that this model takes, or none.")
    return Declined(said, attempts)
