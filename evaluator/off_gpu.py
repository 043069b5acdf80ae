"""Lets a format's code in a worker say that it needs only the CPU, so that others can time meanwhile."""

import contextlib
from collections.abc import Callable

# A worker on a GPU replaces this.
section: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
