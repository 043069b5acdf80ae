"""What kind of kernel a program is, by patterns in its source. This never affects a verdict."""

import functools
import math
import re
from dataclasses import dataclass

from ..evaluator.protocol import Result
from .program import MAX_LINES

MAX_CHARACTERS = 200_000  # Only the start of a longer program is searched.
AXES = ("language", "kernels", "arithmetic", "blocks")
PATTERNS = {
    "Triton": r"@(triton|gluon)\.jit|@jit\b",
    "CUDA": r"__global__",
    "C": r"\bCDLL\b|\bcdll\b",
    "torch.compile": r"torch\.compile",
    "NVRTC": r"nvrtcCompileProgram|compile_cuda\(|_compile_kernel",
    "load_inline": r"load_inline\(",
    "CUB": r"\bcub::",
    "atomics": r"\batomic(Add|Inc|CAS|Exch|Max|Min)|tl\.atomic_|[\"\s](red|atom)\.\w",
    "persistent grid": r"multi_processor_count|multiProcessorCount|num_programs\(0\)\s*+[,)*]"
    r"|\+=\s*+[^=\n]*gridDim",
    "polling": r"\bld\.(relaxed|acquire|volatile)|volatile\s*+=\s*+True",
    "fence": r"__threadfence|\bfence\.|membar",
    "cooperative groups": r"cooperative_groups",
    "thread block clusters": r"__cluster_dims__|\bmapa\b|shared::cluster",
    "dependent launch": r"griddepcontrol|gdc_wait|launch_pdl",
    "evict-first loads": r"evict_first|\.cs\b|__ldcs|no_allocate",
    "read-only loads": r"\.nc\b|__ldg\b",
    "vector loads": r"\.v[248]\.|\b(float|u?int|double)[24]\b",
    "asynchronous copies": r"cp\.async|memcpy_async|tensor_descriptor",
    "prefetching": r"prefetch|L2::(64|128|256)B",
    "warp shuffles": r"__shfl|shfl\.sync|__reduce_[a-z]++_sync",
    "shared memory": r"__shared__",
    "tensor cores": r"tl\.dot\(|\bw?gmma|\bw?mma(\.|::)",
    "fp64 accumulation": r"\bdouble\b|float64|\.f64\b",
    "unrolling": r"#pragma unroll|static_range",
    "inline PTX": r"\basm\b|inline_asm",
    "autotuning": r"triton\.autotune",
    "CUDA graphs": r"CUDAGraph|cuGraph",
    "OpenMP": r"#pragma omp",
}
KERNEL_COUNTS = {"0": 0, "1": 1, "2": 2, "3-5": 5, "6-20": 20, "21+": math.inf}  # Each with its upper limit.
BLOCKS = {"persistent grid": "persistent", "polling": "polling", "atomics": "atomic"}  # The first that fits.
LIBRARY_PRODUCT = re.compile(r"gemm|gemv|cublas|cutlass|nvjet|cudnn|xmma|fmha|flash|winograd", re.IGNORECASE)
COMMENT = re.compile(r"(?<!\S)(?:#(?![a-z])|//).*")  # `#pragma` and `#include` are not comments.


@dataclass(frozen=True)
class Technique:
    name: str
    line: int  # The first that shows it, from 1.


def techniques(source: str) -> list[Technique]:
    return list(_techniques(source))


@functools.lru_cache(maxsize=16)
def _techniques(source: str) -> list[Technique]:
    lines = source.split("\n", MAX_LINES)[:MAX_LINES]
    code = COMMENT.sub("", "\n".join([line[:500] for line in lines])[:MAX_CHARACTERS])
    found = ((name, re.search(pattern, code)) for name, pattern in PATTERNS.items())
    return [Technique(name, code.count("\n", 0, match.end()) + 1) for name, match in found if match]


def language(source: str) -> str:
    used = {technique.name for technique in techniques(source)}
    return next((name for name in ("CUDA", "Triton", "C") if name in used), "PyTorch")


def cell(source: str, result: Result) -> str:
    """The program's place in the MAP-Elites grid: one word for each of `AXES`.

    The axes are choices of design that any task has: how far it is fused, what does its matrix products, and
    how its blocks share the work.
    """
    used = {technique.name for technique in techniques(source)}
    count = max(len(result.kernels), len(result.device_times))
    others = {name for name, _ in result.device_times} - {kernel.name for kernel in result.kernels}
    without_own = "library" if any(map(LIBRARY_PRODUCT.search, others)) else "scalar"
    words = (
        language(source),
        next(word for word, limit in KERNEL_COUNTS.items() if count <= limit),
        "tensor-core" if "tensor cores" in used else without_own,
        next((word for name, word in BLOCKS.items() if name in used), "independent"),
    )
    return " ".join(words)
