"""Imports a task's libraries once, in the fork server, since one like transformers takes seconds."""

import contextlib
import ctypes
import importlib
import os
from collections.abc import Sequence

from . import supervisor

NOT_INITIALIZED = 3  # What the CUDA driver answers until it has been started.


def preload(modules: Sequence[str], on_gpu: bool) -> None:
    if modules and not (on_gpu and _starts_cuda(modules)):
        _import(modules)


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        with contextlib.suppress(Exception):  # It fails again, and is reported, in a worker.
            importlib.import_module(module)


def _starts_cuda(modules: Sequence[str]) -> bool:
    """Tried in a child, since no worker could use the GPU if its parent had started the driver."""

    def attempt() -> None:
        _import(modules)
        answer = ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
        os._exit(answer != NOT_INITIALIZED)

    return os.waitpid(supervisor.fork(attempt), 0)[1] != 0
