"""Lets a format's code say that it needs only the CPU, so that others can time meanwhile."""

import contextlib
from collections.abc import Callable, Iterator

Release = Callable[[], contextlib.AbstractContextManager[object]]
section: Release = contextlib.nullcontext  # A worker on a GPU replaces this for good.


@contextlib.contextmanager
def released_by(release: Release) -> Iterator[None]:
    """For a judge's start, while it has only one thread."""
    global section
    before, section = section, release
    try:
        yield
    finally:
        section = before
