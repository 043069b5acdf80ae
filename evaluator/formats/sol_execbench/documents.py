"""Reads the projects' JSON into typed records. An error names the file, the key and the cause."""

import json
import re
from typing import Any, TypeVar

import msgspec

from ...protocol import UsageError

T = TypeVar("T")
PLACE = re.compile(r"(.*) - at `\$(.*)`", re.DOTALL)


def parse(text: str, where: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" * ("\n" in text)
        raise UsageError(f"{where}{line}, column {error.colno}: {error.msg}. Fix the JSON.") from None
    except UnicodeError:
        raise UsageError(
            f"{where} has an escape, such as \\ud800, that is no character. Remove it."
        ) from None
    except (ValueError, RecursionError):
        raise UsageError(f"{where} nests too deeply, or has too long a number. Fix the JSON.") from None
    return value


def fault(where: str, key: str, cause: str, remedy: str = "Fix that key.") -> UsageError:
    return UsageError(f"{where}, at {key[:200]}: {cause}. {remedy}")


def convert(value: Any, kind: type[T], where: str, key: str = "") -> T:
    """As in both projects, an unknown key is ignored, and a number may be written as a string."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, inner = found.groups() if (found := PLACE.fullmatch(str(error))) else (str(error), "")
        place = (key + inner).removeprefix(".") or "the top level"
        raise fault(where, place, cause[0].lower() + cause[1:200]) from None


def check_entries(document: Any, key: str, kind: type[Any], where: str) -> None:
    """Convert each entry of a mapping by itself, since msgspec's errors leave a mapping's keys out."""
    entries = document.get(key) if isinstance(document, dict) else None
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        convert(entry, kind, where, f"{key}.{name}")
