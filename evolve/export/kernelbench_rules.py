"""What KernelBench's own scripts would refuse in a solution, or change in its problem."""

import ast
import re
from collections.abc import Iterator

from ..evaluator.formats import sources
from ..programs import features

# Its static check reads text, not syntax. So `#` and `//` end a line even in a string, and docstrings count.
COMMENT = re.compile(r"(#|//).*")
FORBIDDEN = {
    "`try` and `except`": r"\b(try|except)\s*:|\bexcept\s+\w",
    "the word `pass`, even in a docstring": r"\bpass\b",
    "threads and processes": r"import\s+(threading|multiprocessing)|from\s+threading\s+import"
    r"|threading\.Thread\s*\(|multiprocessing\.(Manager|Pipe|Pool|Process|Queue)"
    r"|concurrent\.futures|(Process|Thread)PoolExecutor",
    "subclasses of Tensor": r"class\s+\w.{0,200}\((torch\.)?Tensor\)|_make_subclass|torch\.Tensor\.__new__",
    "assigning to a timer": r"(time\.(time|perf_counter)"
    r"|torch\.cuda\.(synchronize|Event(\.record|\.elapsed_time)?))\s*=",
}
REQUIRED = {  # By backend: what must be there, and what to tell a user where it is not.
    "triton": {
        r"@triton\.(autotune|jit)": "it has no `@triton.jit` kernel",
        r"\btl\.\w": "it does not use Triton's language under the name `tl`",
    },
    "cuda": {
        "__global__": "it has no Triton or CUDA kernel of its own",
        "cpp_extension|load_inline": "it builds no CUDA code with `load_inline`, and NVRTC does not count",
    },
    "cute": {r"from cutlass|(cute|cutlass)::": "it does not use CUTLASS"},
    "tilelang": {r"@T\.prim_func": "it has no TileLang kernel"},
}

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# The names in torch that give a tensor some dtype other than float32.
OTHER_DTYPE = re.compile(
    r"u?int\d*|long|short|bool|half|double|b?float16|float64|float8_\w+|complex\d*|c(float|double)"
    r"|randint(_like)?|randperm|multinomial|argmax|argsort"
)


def backend(solution: str) -> str:
    used = {technique.name for technique in features.techniques(solution)}
    if "Triton" in used:
        return "triton"
    code = COMMENT.sub("", solution)
    others = (name for name in ("tilelang", "cute") if not _unmet(name, code))
    return "cuda" if "CUDA" in used else next(others, "cuda")


def refusals(solution: str) -> Iterator[str]:
    """Why the static check refuses this file. What it only warns of is left out."""
    code = COMMENT.sub("", solution)
    for what, pattern in FORBIDDEN.items():
        if found := re.search(pattern, code):
            line = code.count("\n", 0, found.start()) + 1
            yield f"it forbids {what} (line {line})"
    yield from _unmet(backend(solution), code)[:1]


def _unmet(backend: str, code: str) -> list[str]:
    return [cause for pattern, cause in REQUIRED[backend].items() if not re.search(pattern, code)]


def line_with_other_dtype(problem: str, precision: str) -> int | None:
    """Where the problem seems to make an input or a weight that KernelBench's cast would change."""
    kept = {DTYPES[precision], "half" if precision == "fp16" else None}
    lines = []
    for part in _outside_forward(sources.parse(problem, "The task")):
        for node in ast.walk(part):
            if isinstance(node, ast.Attribute) and OTHER_DTYPE.fullmatch(node.attr) and node.attr not in kept:
                lines.append(node.lineno)
            elif isinstance(node, ast.Compare) and ast.unparse(node.left).startswith("torch.rand"):
                lines.append(node.lineno)  # A boolean mask.
    return min(lines, default=None)


def _outside_forward(module: ast.Module) -> Iterator[ast.stmt]:
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            yield from (each for each in node.body if getattr(each, "name", None) == "__init__")
        else:
            yield node
