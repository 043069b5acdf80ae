"""The judge's process: it takes jobs from a client, and runs each in a thread."""

import contextlib
import logging
import os
import select
import sys
import tempfile
import threading
from dataclasses import asdict
from pathlib import Path

import torch

from .. import formats
from ..device import CPU, Card
from ..ipc import heap
from ..ipc.channel import Channel
from ..protocol import Job, Json, Problem, UsageError
from ..sandbox.forkserver import ForkServer
from ..sandbox.preloading import preload
from ..worker import compilers, process
from . import reasons
from .evaluation import Judge


def warm_up_for_gpu() -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        compilers.warm_up()


def start(channel: Channel) -> Judge:
    setup = channel.receive()
    card, problem = Card(**setup["card"]), Problem(**setup["problem"])
    if card != CPU and not torch.cuda.is_available():
        raise UsageError(
            f"torch {torch.__version__} cannot use the {card.name}. Install a CUDA build of torch."
        )

    def warm_up() -> None:
        if card != CPU:
            warm_up_for_gpu()
        preload(formats.get(problem.format).slow_imports(problem), card != CPU)

    forks = ForkServer(process.work, warm_up, [Path(path) for path in setup["hidden"]], private=channel)
    threading.Thread(target=_end_with_the_client, args=[channel], daemon=True).start()
    torch.set_num_threads(1)  # Idle threads would spin on the cores that a candidate is timed on.
    heap.keep_freed_memory()
    task = formats.load(problem, torch.device("cpu" if card == CPU else "cuda"))
    return Judge(card, task, forks)


def _end_with_the_client(channel: Channel) -> None:
    """Even while starting, which can take a minute for a large task."""
    line = select.poll()
    line.register(channel, select.POLLRDHUP)
    line.poll()
    os._exit(0)


class Sender(logging.Handler):
    """Sends messages to the client from any thread. What the judge logs goes there as a notice."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.WARNING)
        self._channel, self._sending = channel, threading.Lock()

    def send(self, message: Json) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._channel.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send({"notice": record.getMessage()})


def serve(channel: Channel) -> None:
    logging.getLogger("evolve").addHandler(sender := Sender(channel))
    try:
        judge = start(channel)
    except UsageError as error:
        channel.send({"error": str(error)})
        return
    except torch.OutOfMemoryError:
        channel.send({"error": "The GPU has too little free memory. See `nvidia-smi` for what holds it."})
        return
    channel.send({"machine": asdict(judge.context.machine), "brief": asdict(judge.context.task.brief())})

    def answer(request: Json) -> None:
        try:
            result = judge.evaluate(Job(**request["job"]))
        except Exception as error:  # noqa: BLE001 - the client waits for an answer
            result = reasons.judge_failure(error)
        sender.send({"id": request["id"], "result": asdict(result)})

    while True:
        threading.Thread(target=answer, args=[channel.receive()], daemon=True).start()


def main() -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Channel(int(sys.argv[1])))
    os._exit(0)  # Every supervisor sees its connection close, and cleans up.
