"""Ctrl-C and SIGTERM. A search stops between two steps, because elsewhere it might be holding a lock."""

import signal

_searching = _requested = False


def install() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, _on_signal)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A search outlives its terminal.


def checkpoint() -> None:
    """A search calls this between its steps."""
    global _searching
    _searching = True
    if _requested:
        signal.alarm(0)
        raise KeyboardInterrupt


def _on_signal(*_: object) -> None:
    """The alarm repeats the signal, in case a library swallows the exception or no checkpoint comes."""
    global _requested
    can_wait, _requested = _searching and not _requested, True
    signal.alarm(5 if can_wait else 2)
    if not can_wait:
        raise KeyboardInterrupt
