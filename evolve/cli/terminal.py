"""All output goes through here, so that text from a model or a candidate stays text."""

import errno
import io
import json
import logging
import os
import sys
from typing import Any, NoReturn

from ..support.text import PlainFormatter, plain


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


class Output(io.FileIO):
    """A standard stream that drops its text once the reader has gone: a closed pipe, or a lost terminal."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            is_answer = self.fileno() == 1 and not notices.to_stdout
            if is_answer and error.errno not in (errno.EPIPE, errno.EIO):  # Such as a table on a full disk.
                raise OSError(error.errno, error.strerror, "Standard output") from None
            return len(data)


def set_up() -> None:
    # Fill any closed standard stream, or a run's file would get its descriptor.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(null)
    encoding = getattr(sys.stdout, "encoding", None)
    streams = (io.BufferedWriter(Output(fd, "w", closefd=False)) for fd in (1, 2))
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(stream, encoding, "backslashreplace", line_buffering=True) for stream in streams
    )
    notices.setFormatter(PlainFormatter())
    log = logging.getLogger("evolve")
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    log.propagate = False
