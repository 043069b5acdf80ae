"""The process that a candidate runs in. The judge trusts nothing that it says."""

import contextlib
import importlib
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .. import inlining
from ..closeness import tensors
from ..ipc import heap, layout
from ..ipc.arena import PAGE, Arena, private
from ..ipc.channel import Channel
from ..protocol import Fault, Json, Status
from . import device_times, inductor, peak_memory, timer
from .compilers import Compilers
from .tamper_check import TamperCheck
from .timer import CpuTimer, CudaTimer

SPIN_SECONDS = 2.0  # Longer than the judge takes between two samples of a large task.
GPU_MEMORY_SHARE = 0.6  # Of the GPU's memory, for torch's allocator in one worker.
COMPILER_ERRORS = (
    "CompilationError",
    "PTXASError",
    "OutOfResources",
    "BackendCompilerFailed",
    "InductorError",
)
# `torch.set_default_device` would slow the worker's own tensor operations, which looks like hidden time.
_without_modes = torch._C.DisableTorchFunction


class Worker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._mapped: list[Arena] = []  # The one that the judge shares comes first.
        self._calls = 0
        self._last_input: Any = None

    def start(self, request: Json) -> Json:
        self._device = torch.device(request["device"])
        self._timer = CpuTimer()
        self._compilers = None
        if self._device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(GPU_MEMORY_SHARE)
            self._timer, self._compilers = CudaTimer(request["timing"]), Compilers(self._off_gpu)
        else:
            heap.keep_freed_memory()
        own = (timer, CpuTimer, CudaTimer, self._timer, layout, layout.Layout, Channel, Worker)
        self._tamper_check = TamperCheck([globals(), *map(vars, own)])
        return {}

    def load(self, request: Json) -> Json:
        folder = Path.cwd() / "program"
        folder.mkdir()
        for name, text in (request["files"] | {f"{inlining.MODULE}.py": inlining.LAUNCHER}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        sys.path.insert(0, str(folder))
        sys.argv = ["submission.py"]
        if request["as_script"]:
            try:
                runpy.run_path(str(folder / "submission.py"), run_name="__main__")
            except SystemExit as stop:
                if stop.code:
                    raise
            return {}
        kernel = getattr(importlib.import_module(request["entry"]), "custom_kernel", None)
        if not callable(kernel):
            raise Fault("compile_error", "the program defines no function custom_kernel(data)")
        self._kernel: Callable[[Any], Any] = kernel
        # A task's adapter may have a step to take before each call, such as resetting a model's state.
        self._prepare = getattr(kernel, "prepare", None) if request["entry"] != "submission" else None
        self._wait_for_gpu()
        return {}

    def map(self, request: Json) -> Json:
        """Let go of the memory that holds the input, and take the judge's new arena if one has come."""
        self._input_buffer, self._last_input = torch.empty(0), None
        while self._mapped:
            self._mapped.pop().close()
        if self._channel.fds:
            if not request["transient"]:  # The cached blocks of smaller cases will not fit this one.
                heap.release_gpu_cache()
            self._mapped.append(Arena(self._device, request["arena"], self._channel.fds[0]))
        if request.get("transient"):  # Not from torch, which would keep it after the call.
            self._mapped.append(Arena(self._device, request["transient"] + PAGE))
            self._input_buffer = self._mapped[1].bytes
        return {}

    def warm_up(self, request: Json) -> Json:
        """Repeat the last call in a tight loop. The next input is not in the shared block yet."""
        for _ in range(request["calls"]):
            if self._prepare:
                self._prepare()
            self._kernel(self._last_input)
            self._timer.settle()
        return {}

    def call(self, request: Json) -> Json:
        shared, size, reply = self._mapped[0].bytes, request["size"], dict[str, Any]()
        if len(self._input_buffer) < size + PAGE:
            self._last_input = None
            self._input_buffer = private(self._device, size + PAGE)
        self._calls += 1
        with _without_modes():
            live, staged = self._live_input(size), shared[:size]
            kernel, data = self._kernel, layout.build(request["input"], live)
        if request["apart"]:  # For compute-sanitizer, which knows only the bounds of whole allocations.
            data = layout.build(request["input"], shared, copy=True)
        written = [tensors(data)[index] for index in request["compared"]]
        if self._prepare:
            self._prepare()

        def snapshot(output: Any) -> None:
            if request["style"] == "plain":
                self._wait_for_gpu()
            places = layout.Layout(self._device, end=size)
            with _without_modes():
                reply["output"], reply["written"] = places.add(output), places.add(written)
                if places.end > len(shared):
                    raise Fault("wrong", f"returned {places.end - size:,} bytes, far more than the reference")
                for offset, content in places.placed:
                    self._timer.copy(shared[offset : offset + len(content)], content)
                # In one pass too. To the judge's clock, a second would look like time that the program hides.
                for place, view in places.with_gaps:
                    timer.Tensor.copy_(layout.build(place, shared), view)

        self._last_input = data
        with contextlib.ExitStack() as stack:
            if request["watch"] and self._compilers:
                stack.enter_context(self._compilers.watch(reply, request["assembly"]))
            if request["watch"]:
                stack.enter_context(inductor.watch(reply))
            if request["memory"]:
                stack.enter_context(peak_memory.watch(reply, self._device))
            if request["profile"]:
                kernel = _profiled(kernel)
            if request["device_times"]:
                kernel = device_times.watched(kernel, reply)
            times = self._timer.run(kernel, data, live, staged, snapshot, request["style"])
        if request["watch"] and self._compilers:
            reply["reserved"] = torch.cuda.max_memory_reserved()
        return reply | {"us": times[0], "host_us": times[1], "grew": times[2]}

    def audit(self, request: Json) -> Json:
        """Follows each call. It is a step of its own so that its time adds no noise to the judge's clock."""
        self._tamper_check.check()
        if size := request["size"]:  # The judge wants to see what became of the input.
            self._timer.copy(self._mapped[0].bytes[:size], self._live_input(size))
            self._timer.settle()
        return {}

    def _live_input(self, size: int) -> torch.Tensor:
        """The input keeps its address for two calls, then moves: a program may rely on neither."""
        return self._input_buffer[PAGE * (self._calls // 2 % 2) :][:size]

    def _wait_for_gpu(self) -> None:
        """The program's Python code has returned, so the judge can take a long wait for a hung kernel."""
        self._channel.send({"state": "waiting for the GPU"})
        self._timer.settle()

    @contextlib.contextmanager
    def _off_gpu(self) -> Iterator[None]:
        """Tell the judge that this worker only compiles, so that others may time on the GPU meanwhile."""
        self._channel.send({"state": "compiling"})
        try:
            yield
        finally:
            self._channel.send({"state": "compiled"})
            self._channel.receive()


def _profiled(kernel: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def run(data: Any) -> Any:
        with torch.cuda.profiler.profile():
            return kernel(data)

    return run


def _explain(error: BaseException, step: str) -> tuple[Status, str]:
    """The status that an exception earns, and the error with the program's line."""
    if isinstance(error, Fault):
        return error.status, error.reason
    text = "".join(traceback.format_exception_only(error)).strip()
    if error.__cause__ and str(error.__cause__) not in text:
        text += f"\n{type(error.__cause__).__name__}: {error.__cause__}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith("/submission.py")]
    if frames:
        text += f"\nat line {frames[-1].lineno}: {frames[-1].line}"
    if step == "start":
        return "infra_error", text
    out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    from_compiler = any(kind.__name__ in COMPILER_ERRORS for kind in type(error).__mro__)
    return "compile_error" if from_compiler or (step == "load" and not out_of_memory) else "crashed", text


def work(channel: Channel) -> None:
    worker = Worker(channel)
    steps = {name: getattr(worker, name) for name in ("start", "load", "map", "warm_up", "call", "audit")}
    while (request := channel.receive(max_fds=1))["step"] != "end":
        try:
            reply = steps[request["step"]](request)
        except BaseException as error:  # noqa: BLE001 - whatever a candidate raises is its verdict
            status, reason = _explain(error, request["step"])
            reply = {"status": status, "reason": reason}
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
        channel.send(reply | {"nonce": request["nonce"]})
        if request.get("style") in ("timed", "late") and torch.cuda.is_initialized():
            channel.spin(SPIN_SECONDS)  # The leaderboard's harness stays awake too.


if __name__ == "__main__":
    work(Channel(int(sys.argv[1])))
