"""Which model to ask when the user names none."""

import re

from ...evaluator.protocol import UsageError
from .client import Client
from .command import Command

# Mid-priced reasoning models, best choice first. The last is for the gateways that still serve it.
PREFERRED = (
    "gpt-6.1-terra",
    "gpt-5.6-terra",
    "gpt-6.2-sol",
    "gpt-6.1-sol",
    "gpt-6-luna",
    "gpt-5.4-mini",
    "claude-sonnet-5-6",
    "gemini-3.8-flash",
    "gpt-5-mini",
)
NOT_FOR_CHAT = re.compile(
    r"embed|rerank|moderation|whisper|transcribe|realtime|dall-e"
    r"|\b(tts|sora|babbage|davinci|gpt-(audio|image|live)|chatgpt-image)\b"
)
NAMES_SHOWN = 5


class NoModel(UsageError):
    """The user named no model, and the endpoint offers none that will do."""


def default_models(client: Client | Command) -> list[str]:
    """The models to try in turn, until one is not refused. Raises `NoModel`, and what listing them does."""
    listed = client.models()
    if listed is None:
        return list(PREFERRED)
    usable = [name for name in listed if not NOT_FOR_CHAT.search(_bare(name))]
    if len(usable) == 1:
        return usable
    if preferred := [name for wanted in PREFERRED for name in usable if _bare(name) == wanted]:
        return preferred
    if not usable:
        raise NoModel(f"{client.name} lists no usable model. Name one with --model.")
    names = ", ".join(usable[:NAMES_SHOWN]) + (", ..." if len(usable) > NAMES_SHOWN else "")
    raise NoModel(f"{client.name} lists none of the default models. Name one with --model: it has {names}.")


def none_left(refusal: Exception) -> NoModel:
    return NoModel(f"No default model can be used. {refusal}")


def _bare(name: str) -> str:
    """Without a prefix such as OpenRouter's `openai/` or Gemini's `models/`."""
    return name.rpartition("/")[2].lower()
