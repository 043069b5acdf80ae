"""Watches a worker's compilers: to free the GPU while they run, and to learn what they built."""

import base64
import contextlib
import functools
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

import torch
from torch.utils._filelock import FileLock
from torch.utils.file_baton import FileBaton

from .. import off_gpu
from ..ipc import cuda
from ..protocol import Json, Kernel

MAX_LAUNCHES = 16
MAX_ASSEMBLY_BYTES = 4 << 20


def warm_up() -> None:
    """Do once, in the fork server, what every GPU worker would repeat. None of it starts CUDA."""
    with contextlib.suppress(Exception):  # Whatever fails here fails again, and is reported, in a worker.
        from cuda.bindings import driver, nvrtc  # noqa: F401

        nvrtc.nvrtcVersion()  # Loads the library. A compile would start the driver, for its cache.
    with contextlib.suppress(Exception):
        import triton.language
        from triton.backends.nvidia.driver import CudaDriver
        from triton.runtime.cache import triton_key

        triton_key()
        triton.runtime.driver.set_active(CudaDriver())


class Compilers:
    def __init__(self, release_gpu: Callable[[], AbstractContextManager[None]]) -> None:
        self._release_gpu, off_gpu.section = release_gpu, self._off_gpu
        self._busy = False
        self._triton: list[Any] = []
        self._nvrtc: list[Json] = []
        self._wrap(subprocess, "run")  # ninja, nvcc and cc
        self._wrap(subprocess, "call")
        # These wait for another worker's build, and that worker needs the GPU before it can finish.
        self._wrap(FileBaton, "wait")  # `load_inline` before torch 2.14.
        self._wrap(FileLock, "__enter__")  # `load_inline` from 2.14 on, and Inductor.
        self._wrap(torch, "compile")  # Its imports take seconds.
        self._wrap(torch._TorchCompileInductorWrapper, "__call__", needs_gpu=_tunes_as_it_compiles)
        with contextlib.suppress(ImportError):
            import triton.compiler

            self._wrap(triton.compiler, "compile", lambda kernel, _: self._triton.append(kernel))
        with contextlib.suppress(ImportError):
            from cuda.bindings import nvrtc

            self._wrap(nvrtc, "nvrtcCompileProgram", lambda _, arguments: self._keep_nvrtc(arguments[0]))

    def _wrap(
        self,
        module: Any,
        name: str,
        keep: Callable[[Any, Any], None] | None = None,
        needs_gpu: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def compile_off_gpu(*arguments: Any, **options: Any) -> Any:
            with contextlib.nullcontext() if needs_gpu(arguments) else self._off_gpu():
                built = original(*arguments, **options)
            if keep:
                keep(built, arguments)
            return built

        setattr(module, name, compile_off_gpu)

    @contextlib.contextmanager
    def _off_gpu(self) -> Iterator[None]:
        if self._busy or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._busy = True
        try:
            with self._release_gpu():
                yield
        finally:
            self._busy = False

    def _keep_nvrtc(self, program: Any) -> None:
        from cuda.bindings import nvrtc

        parts = {}
        for kind in ("PTX", "CUBIN"):
            error, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
            parts[kind] = bytes(0 if error else size)
            if parts[kind]:
                getattr(nvrtc, f"nvrtcGet{kind}")(program, parts[kind])
        self._nvrtc.append(_assembly(parts["PTX"].rstrip(b"\0").decode(errors="replace"), parts["CUBIN"]))

    @contextlib.contextmanager
    def watch(self, into: Json, assembly: bool) -> Iterator[None]:
        """Describe the Triton and driver-API launches made inside the block. Others are not seen."""
        launches: list[tuple[Any, int, int]] = []  # The function, its threads, its dynamic shared memory.
        launched: dict[int, Any] = {}
        api = cuda.api()
        launch = api.cuLaunchKernel

        def on_driver_launch(*arguments: Any, **options: Any) -> Any:
            if len(arguments) > 7:
                launches.append((arguments[0], arguments[4] * arguments[5] * arguments[6], arguments[7]))
            return launch(*arguments, **options)

        def on_triton_launch(metadata: Any) -> None:
            for kernel in self._triton:
                if metadata is not None and kernel.function == metadata.get()["function"]:
                    launches.append((kernel.function, kernel.metadata.num_warps * 32, kernel.metadata.shared))
                    launched[kernel.function] = kernel

        with contextlib.ExitStack() as undo:
            for module in (api, sys.modules["submission"]):  # A program may have its own name for it.
                for name in [name for name, value in vars(module).items() if value is launch]:
                    setattr(module, name, on_driver_launch)
                    undo.callback(setattr, module, name, launch)
            with contextlib.suppress(ImportError, AttributeError):  # The hook is there from Triton 3.5 on.
                from triton import knobs

                knobs.runtime.launch_enter_hook.add(on_triton_launch)
                undo.callback(knobs.runtime.launch_enter_hook.remove, on_triton_launch)
            yield
        with contextlib.suppress(ArithmeticError, RuntimeError, TypeError, ValueError):
            into["kernels"] = [asdict(_describe(*launch)) for launch in launches[:MAX_LAUNCHES]]
        if assembly:
            names = {kernel["name"] for kernel in into.get("kernels", ())}
            direct = [k for k in self._triton if k.function is None and k.name in names]  # By `load_triton`.
            built = [_assembly(k.asm["ptx"], k.asm["cubin"]) for k in (*launched.values(), *direct)]
            built = self._nvrtc + built
            into["assembly"] = built if len(str(built)) < MAX_ASSEMBLY_BYTES else []


def _tunes_as_it_compiles(arguments: Any) -> bool:
    return any("autotune" in option for option in arguments[0].config)


def _assembly(ptx: str, cubin: bytes) -> Json:
    return {"ptx": ptx, "cubin": base64.b64encode(cubin).decode()}


def _describe(handle: Any, threads: int, dynamic_shared: int) -> Kernel:
    api = cuda.api()
    function = api.CUfunction(int(handle))

    def attribute(name: str) -> int:
        key = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(cuda.call("cuFuncGetAttribute", key, function))

    blocks = cuda.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, dynamic_shared)
    per_sm = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR
    return Kernel(
        name=cuda.call("cuFuncGetName", function).decode(),
        registers=attribute("NUM_REGS"),
        spill_bytes=attribute("LOCAL_SIZE_BYTES"),
        shared_bytes=attribute("SHARED_SIZE_BYTES") + dynamic_shared,
        threads=threads,
        occupancy=blocks * threads / cuda.call("cuDeviceGetAttribute", per_sm, 0),
    )
