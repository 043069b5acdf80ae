"""Work in the background that does not keep the process alive, as a thread pool's would after Ctrl-C."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


class Cancelled(KeyboardInterrupt):
    """What Ctrl-C is to the main thread."""


@dataclass(eq=False)
class Scope:
    """One of several searches in a process. A thread that it spawns is in it too."""

    name: str
    is_cancelled: bool = False


scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def checkpoint() -> None:
    if (current := scope.get()) and current.is_cancelled:
        raise Cancelled


def spawn(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - whoever reads the result gets it
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return future
