"""Work in the background that does not keep the process alive, as a thread pool's would after Ctrl-C."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def spawn(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - whoever reads the result gets it
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
