"""Every call to Ray. It joins a cluster that is there already, and never starts one."""

import contextlib
import logging
import os
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

from ..evaluator.device import Card
from ..evaluator.protocol import UsageError
from ..settings import Settings
from ..support.threads import spawn
from . import actor

CONNECT_SECONDS = 30
KIND = "accelerator_type:"  # A node has this resource, followed by the kind of its GPUs.
JOINING = "Start one with `ray start --head`, or add this machine to one with `ray start --address`."
ENVIRONMENT = {  # Ray reads these when it is imported.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Or a late call would start a cluster.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` would send the working directory to every node.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # Or SIGTERM would print a stack.
}
# An actor inherits the environment of `ray start`, which may have had the key.
NO_KEY = {"env_vars": {"OPENAI_API_KEY": "", "OPENAI_BASE_URL": ""}}
log = logging.getLogger("evolve")


class ActorLost(Exception):
    """The actor or its node has died, or the connection is closed."""


class Connection:
    def __init__(self, address: str) -> None:
        """A program that has called `ray.init` itself shares its connection, which stays open."""
        os.environ.update(ENVIRONMENT)
        try:
            import ray
        except ImportError:
            raise UsageError("--ray needs Ray, which is not installed: pip install ray") from None
        self._ray: Any = ray
        self._lock, self._open, self._ours = threading.Lock(), True, not ray.is_initialized()
        self._ray.cloudpickle.register_pickle_by_value(actor)
        if self._ours:
            self._connect(address)

    def _connect(self, address: str) -> None:
        if address == "auto" and (named := os.getenv("RAY_ADDRESS")):
            address = str(Settings().with_({"ray": named}, "RAY_ADDRESS").ray)
        init = partial(self._ray.init, address, logging_level=logging.CRITICAL, log_to_driver=False)
        try:
            if address != "auto":  # Ray itself would try for many minutes.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
            spawn(init).result(CONNECT_SECONDS)  # In the main thread, it would take over SIGTERM.
        except Exception as error:  # noqa: BLE001 - Ray raises many kinds
            cause = " ".join(str(error).split()).partition(" Please")[0].rstrip(".") or "no answer"
            remedy = "" if "token" in cause else f" {JOINING}"  # For a token, Ray gives the remedy.
            raise UsageError(f"Cannot join the Ray cluster ({address}): {cause}.{remedy}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
        if self._ours:
            self._ray.shutdown()

    @contextlib.contextmanager
    def _calling_ray(self) -> Iterator[None]:
        """Ray ends a process that calls it after `shutdown`."""
        with self._lock, self._translated():
            if not self._open:
                raise ActorLost("the connection to Ray is closed")
            yield

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        errors = self._ray.exceptions
        try:
            yield
        except errors.RayTaskError as error:
            raise error.cause from None
        except errors.RayError as error:
            log.debug(f"Ray: {error}")
            raise ActorLost("its Ray actor or node was lost") from None

    def _cards(self) -> Counter[str]:
        """By Ray's name for their kind, with cores as `cpu`."""
        with self._calling_ray():
            nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        cards = Counter[str]()
        for resources in nodes:
            cards["cpu"] += int(resources.get("CPU", 0))
            for kind in (name.removeprefix(KIND) for name in resources if name.startswith(KIND)):
                cards[kind] += int(resources.get("GPU", 0))
        return +cards

    def describe(self) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in self._cards().most_common()) or "nothing"

    def commonest_gpu(self) -> str:
        """The short name of a GPU, or `cpu` if there is none."""
        gpus = [_card(kind).short_name for kind, _ in self._cards().most_common() if kind != "cpu"]
        return gpus[0] if gpus else "cpu"

    def offer(self, gpu: str) -> tuple[int, dict[str, Any]]:
        """How many GPUs of this kind there are, and what an actor asks for to get one."""
        for kind, count in self._cards().most_common():
            if kind == gpu == "cpu":
                return count, {"num_cpus": 1}
            if _card(kind).is_called(Card(gpu, "").short_name):
                return count, {"num_cpus": 0, "num_gpus": 1, "resources": {KIND + kind: 0.001}}
        return 0, {}

    def create(self, kind: type, threads: int, needs: dict[str, Any]) -> Any:
        """The actor belongs to this process, so Ray ends it however this process ends."""
        options = {"max_concurrency": threads, "scheduling_strategy": "SPREAD", "runtime_env": NO_KEY}
        with self._calling_ray():
            return self._ray.remote(kind).options(**options, **needs).remote()

    def call(self, method: Any, *arguments: object) -> Any:
        with self._calling_ray():
            future = method.remote(*arguments).future()
        with self._translated():
            return future.result()

    def kill(self, handle: Any) -> None:
        with contextlib.suppress(ActorLost), self._calling_ray():
            self._ray.kill(handle)


def _card(kind: str) -> Card:
    return Card(kind.replace("-", " "), "")
