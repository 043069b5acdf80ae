"""Lets a process that holds the GPU lock give it up while `torch.compile` works."""

import contextlib
from collections.abc import Callable
from typing import Any


def while_compiling(section: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, each of Dynamo's compilations runs inside a new `section()`."""
    from torch._dynamo.callback import CallbackTrigger, on_compile_end, on_compile_start

    entered = contextlib.ExitStack()

    def enter(event: Any) -> None:
        if event.callback_trigger == CallbackTrigger.DYNAMO:
            entered.enter_context(section())

    on_compile_start(enter)
    on_compile_end(lambda _: entered.close())
