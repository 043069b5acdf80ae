"""All output goes through here, so that text from a model or a candidate stays text."""

from __future__ import annotations

import io
import json
import logging
import sys
from typing import NoReturn

from ..text import PlainFormatter, plain


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def say_json(document: object) -> None:
    print(json.dumps(document, allow_nan=False), flush=True)


def remark(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def fail(text: str) -> NoReturn:
    remark(f"error: {text}")
    sys.exit(2)


class Notices(logging.Handler):
    """A search's notices are its output. Other commands keep standard output for their answer."""

    to_stdout = False

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stdout if self.to_stdout else sys.stderr, flush=True)


notices = Notices(logging.INFO)


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    notices.setFormatter(PlainFormatter())
    log = logging.getLogger("evolve")
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    log.propagate = False
