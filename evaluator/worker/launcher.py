"""Compiles CUDA C++ with NVRTC, and launches it, or a Triton kernel, at little cost in CPU time.

A program imports this file as `evolve_cuda`, and an export holds a copy of it. So it needs only torch and
cuda.bindings, and keeps to what GPU MODE and KernelBench allow in a file.
"""

import ctypes
import functools
import json
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

__all__ = ["checked", "compile_cuda", "load_triton"]

SCALARS: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "char": ctypes.c_byte,
    "signed char": ctypes.c_byte,
    "unsigned char": ctypes.c_ubyte,
    "short": ctypes.c_short,
    "unsigned short": ctypes.c_ushort,
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "long": ctypes.c_long,
    "unsigned long": ctypes.c_ulong,
    "long long": ctypes.c_longlong,
    "unsigned long long": ctypes.c_ulonglong,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}
# The compiler reports a kernel's parameter types, as the numbers in the mangled name of an `evolve_tag`.
# A scalar's number is its place in SCALARS, and a struct's is POINTER plus its size.
POINTER = len(SCALARS)
REFLECTION = f"""
template <class T> constexpr int evolve_code = {POINTER} + sizeof(T);
template <class T> constexpr int evolve_code<T*> = {POINTER};
template <int... codes> struct evolve_codes {{}};
template <class... T> __device__ evolve_codes<evolve_code<T>...> evolve_signature(void (*)(T...));
template <class T> __device__ char evolve_tag;
""" + "".join(f"template <> constexpr int evolve_code<{name}> = {n};\n" for n, name in enumerate(SCALARS))
TRITON_SCALARS = {
    "i1": "bool",
    "u1": "bool",
    "i32": "int",
    "u32": "unsigned",
    "i64": "long long",
    "u64": "unsigned long long",
    "fp32": "float",
    "fp64": "double",
}
TRITON_EXTRAS = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
CONFIG = "7IP16x"  # A CUlaunchConfig: the grid, the block, the shared memory, the queue, and no attributes.
UNWRAPPED_LAUNCH = driver.cuLaunchKernel


def compile_cuda(
    source: str, *names: str, shared: int | Mapping[str, int] = 0, options: Sequence[str] = (), **defines: Any
) -> Any:
    """Compile for the current GPU. Returns the `Kernel` of that name, or a list for several names.

    `shared` is the bytes of dynamic shared memory, for every kernel or by name. `options` go to NVRTC.
    Each other keyword becomes a `#define`, in which a string is a string literal.
    """
    sizes = dict(shared) if isinstance(shared, Mapping) else dict.fromkeys(names, shared)
    if not names or not all(isinstance(name, str) for name in names) or sizes.keys() - set(names):
        raise TypeError('name each kernel, as in compile_cuda(SOURCE, "a", "b", shared={"a": 1024})')
    major, minor = torch.cuda.get_device_capability()
    target = f"--gpu-architecture=sm_{major}{minor}{'a' if major >= 9 else ''}"
    macros = "".join(f"#define {key} {json.dumps(value)}\n" for key, value in defines.items())
    tags = [f"&evolve_tag<decltype(evolve_signature({name}))>" for name in names]
    cubin, symbols = build(f"{REFLECTION}{macros}#line 1\n{source}", [target, *options], [*names, *tags])
    module = Module(cubin, clusters=major >= 9 and "__cluster_dims__" in source)
    codes = ([int(code) for code in re.findall(rb"Li(\d+)E", symbols[tag])] for tag in tags)
    kernels = [
        Kernel(module, name, symbols[name], each, sizes.get(name, 0))
        for name, each in zip(names, codes, strict=True)
    ]
    return kernels if len(kernels) > 1 else kernels[0]


def load_triton(compiled: Any) -> Callable[..., None]:
    """Takes what a Triton kernel's `warmup` returns. Call the result as `kernel(grid, *arguments)`.

    Leave out the arguments that were compiled in: each `tl.constexpr`, None, and any integer that was 1.
    """
    metadata = compiled.metadata
    kinds = [kind for kind in compiled.src.signature.values() if kind != "constexpr"]
    needs = [name for name in TRITON_EXTRAS if getattr(metadata, name, 0)] + ["clusters"] * (
        metadata.num_ctas > 1
    )
    needs += [str(kind) for kind in kinds if kind[:1] != "*" and kind not in TRITON_SCALARS]
    if needs:
        raise TypeError(f"{compiled.name} uses {needs[0]}, so launch it through Triton")
    codes = [POINTER if kind[0] == "*" else list(SCALARS).index(TRITON_SCALARS[kind]) for kind in kinds]
    module = Module(compiled.asm["cubin"], clusters=False)
    kernel = Kernel(module, compiled.name, compiled.name.encode(), codes, metadata.shared)
    threads = 32 * metadata.num_warps
    return lambda grid, *arguments: kernel(grid, threads, *arguments)


def checked(error: Any, *values: Any) -> Any:
    """The value of a call to cuda.bindings, as in `checked(*driver.cuCtxGetCurrent())`."""
    if error:
        raise RuntimeError(error.name)
    return values[0] if values else None


def build(source: str, options: list[str], expressions: list[str]) -> tuple[bytes, dict[str, bytes]]:
    """The cubin, and the symbol in it that each C++ expression names."""
    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    for expression in expressions:
        checked(*nvrtc.nvrtcAddNameExpression(program, expression.encode()))
    if error := nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])[0]:
        log = bytes(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(log.decode(errors="replace").rstrip("\0") or error.name)
    cubin = bytes(checked(*nvrtc.nvrtcGetCUBINSize(program)))
    checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
    symbols = {each: checked(*nvrtc.nvrtcGetLoweredName(program, each.encode())) for each in expressions}
    nvrtc.nvrtcDestroyProgram(program)
    return cubin, symbols


class Module:
    """A cubin, loaded once on each GPU, so that its kernels share their `__device__` variables."""

    def __init__(self, cubin: bytes, clusters: bool) -> None:
        self.cubin, self.clusters = cubin, clusters
        self.handles: dict[int, Any] = {}

    def function(self, device: int, symbol: bytes, shared: int) -> Any:
        use_context_of(device)
        if device not in self.handles:  # Where two threads load it at once, both keep the first copy.
            self.handles.setdefault(device, checked(*driver.cuModuleLoadData(self.cubin)))
        function = checked(*driver.cuModuleGetFunction(self.handles[device], symbol))
        attributes = driver.CUfunction_attribute
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared and driver.cuFuncSetAttribute(function, limit, shared)[0]:
            raise ValueError(f"this GPU cannot give a block {shared:,} bytes of dynamic shared memory")
        if self.clusters:  # Allows more than 8 blocks in one.
            large = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            checked(*driver.cuFuncSetAttribute(function, large, 1))
        return function


def use_context_of(device: int) -> None:
    """Make torch's context for this GPU the calling thread's."""
    context = checked(*driver.cuDevicePrimaryCtxRetain(checked(*driver.cuDeviceGet(device))))
    checked(*driver.cuCtxSetCurrent(context))


class Kernel:
    """Call it as `kernel(grid, block, *arguments)`. Grid and block are each an int or a tuple of up to 3.

    A launch usually finds the CPU's caches cold, so it calls the driver directly. It goes through
    cuda.bindings only after an error, or while a tool that watches launches has wrapped that.
    """

    def __init__(self, module: Module, name: str, symbol: bytes, codes: Sequence[int], shared: int) -> None:
        self.module, self.name, self.symbol, self.shared = module, name, symbol, shared
        parameters = [parameter(code, f"argument {n} of {name}") for n, code in enumerate(codes, 1)]
        self.formats = [each for each, _ in parameters]
        self.converters = [convert for _, convert in parameters]
        self.spare: dict[int, Arguments] = {}  # A launch takes it out, so two threads never share one.
        self.only_gpu = torch.cuda.device_count() == 1
        self.functions: dict[int, Any] = {}
        self.handles: dict[int, int] = {}  # The same, as addresses.
        self.function(torch.cuda.current_device())
        address = int(checked(*driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0)))
        self.launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(address)

    def function(self, device: int) -> Any:
        """The driver's handle, which also serves for a launch that needs `cuLaunchKernelEx`."""
        if device not in self.functions:
            self.functions[device] = self.module.function(device, self.symbol, self.shared)
        elif not int(driver.cuCtxGetCurrent()[1]):  # A thread that has not used the GPU yet.
            use_context_of(device)
        return self.functions[device]

    def __call__(self, grid: int | Sequence[int], block: int | Sequence[int], *arguments: Any) -> None:
        if len(arguments) != len(self.formats):
            raise TypeError(f"{self.name} takes {len(self.formats)} arguments, not {len(arguments)}")
        device = 0 if self.only_gpu else torch.cuda.current_device()
        handle = self.handles.get(device) or self.handles.setdefault(device, int(self.function(device)))
        packed = self.spare.pop(device, None) or Arguments(self.formats)
        values = [convert(a, device) for convert, a in zip(self.converters, arguments, strict=True)]
        queue = torch._C._cuda_getCurrentRawStream(device)
        config = (*xyz(grid), *xyz(block), self.shared, queue)
        packed.write(*config, *values)
        is_watched = driver.cuLaunchKernel is not UNWRAPPED_LAUNCH
        if is_watched or self.launch(packed.config, handle, packed.address, None):
            # `function` also gives this thread a context, if that is what it lacked.
            (error,) = driver.cuLaunchKernel(self.function(device), *config, packed.address, 0)
            if error:
                raise RuntimeError(
                    f"{error.name} in launching {self.name} with grid {grid} and block {block}"
                )
        self.spare[device] = packed


class Arguments:
    """Memory for a launch's configuration and arguments, and the array of the arguments' addresses."""

    def __init__(self, formats: list[str]) -> None:
        # Triton adds up to two pointers to scratch memory, which stay null.
        formats = [CONFIG, *formats, "P", "P"]
        values = ctypes.create_string_buffer(struct.calcsize("".join(formats)))
        ends = (struct.calcsize("".join(formats[:n])) for n in range(1, len(formats) + 1))
        starts = [end - struct.calcsize(each) for end, each in zip(ends, formats, strict=True)]
        self.config, *addresses = (ctypes.addressof(values) + at for at in starts)
        self.pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self.address = ctypes.addressof(self.pointers)
        self.write = functools.partial(struct.Struct("".join(formats[:-2])).pack_into, values, 0)


def xyz(size: Any) -> tuple[int, ...]:
    if isinstance(size, (int, Integral)):
        return int(size), 1, 1
    if not isinstance(size, (tuple, list)) or not 1 <= len(size) <= 3:
        raise TypeError(f"a grid or a block is an int or a tuple of up to 3, not this {type(size).__name__}")
    return (*size, 1, 1)[:3]


def parameter(code: int, what: str) -> tuple[str, Callable[[Any, int], Any]]:
    """A parameter's format for `struct`, and a function that converts an argument for it or refuses it."""
    if code == POINTER:
        return "P", pointer(what)
    if code > POINTER:
        return f"{code - POINTER}s", record(what, code - POINTER)
    name, ctype = list(SCALARS.items())[code]
    return ctype._type_, real(what) if name in ("float", "double") else integer(what, name)


def pointer(what: str) -> Callable[[Any, int], int]:
    def convert(value: Any, device: int) -> int:
        if isinstance(value, torch.Tensor):
            if value.get_device() == device or (value.is_cpu and value.is_pinned()):
                return value.data_ptr()
            raise ValueError(f"{what} is on {value.device}, and the current GPU is cuda:{device}")
        if value is None or type(value) is int:
            return value or 0
        raise TypeError(f"{what} takes a tensor, an address or None, not {type(value).__name__}")

    return convert


def record(what: str, size: int) -> Callable[[Any, int], bytes]:
    def convert(value: Any, device: int) -> bytes:
        if isinstance(value, driver.CUtensorMap) and size == 128:
            return ctypes.string_at(value.getPtr(), size)
        if isinstance(value, ctypes.Structure) and ctypes.sizeof(value) == size:
            return bytes(value)
        raise TypeError(f"{what} takes a ctypes.Structure or a CUtensorMap of {size} bytes")

    return convert


def real(what: str) -> Callable[[Any, int], float]:
    def convert(value: Any, device: int) -> float:
        if isinstance(value, (float, Real)):
            return float(value)
        raise TypeError(f"{what} takes a number, not {type(value).__name__}")

    return convert


def integer(what: str, name: str) -> Callable[[Any, int], int]:
    count = 2 if name == "bool" else 256 ** ctypes.sizeof(SCALARS[name])
    low = -count // 2 if SCALARS[name](-1).value < 0 else 0
    high, kind = low + count, bool if name == "bool" else int

    def convert(value: Any, device: int) -> int:
        if not isinstance(value, (int, Integral)):
            raise TypeError(f"{what} takes an integer, not {type(value).__name__}")
        if not low <= int(value) < high:
            raise OverflowError(f"{what} is {value}, which does not fit its type, {name}")
        return kind(value)

    return convert
