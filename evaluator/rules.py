"""The GPU MODE leaderboard's rules for a submission."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence

from . import inlining
from .protocol import UsageError

MAX_BYTES = 1_000_000
GPUS = ("B200", "H100", "A100", "L4")  # Those of the built-in tasks' leaderboards.
# Some problems list a pool of machines. Most pools are named as `B200_Nebius` is; these are not.
POOLS = {"NVIDIA": "B200"}
# Both match from the start of a line, which for Python follows either \r or \n.
DIRECTIVE = re.compile(r"(?<![^\r\n])#!POPCORN\b[^\r\n]*\r?\n?")
CODE_OR_END = re.compile(r"(?<![^\r\n])[ \t\f]*[^\s#]|\Z")
BANNED = "stream"
NOTICE = (
    "# For the leaderboard's inputs only: other shapes, dtypes, layouts or uses may give wrong results.\n"
)
GRAPH_CAPTURE = re.compile(r"\b(?:CUDAGraph|cuda\.graph|make_graphed_callables)\(")
LAUNCHER_AS_STRING = re.compile(rf"""["']{inlining.MODULE}["']""")

KERNELGUARD_SECONDS = 30  # As long as the leaderboard's server waits for it.
KERNELGUARD = """\
import faulthandler, json, sys, kernelguard

faulthandler.dump_traceback_later(2 * float(sys.argv[1]), exit=True)  # In case our parent is killed.
try:
    report = kernelguard.analyze_code(sys.stdin.buffer.read().decode(), compute_structural_hash=False)
except Exception as error:
    report = {"error": repr(error)}
json.dump(report, sys.stdout)
"""


def listed_gpu(gpu: str, gpus: Sequence[str] = ()) -> str | None:
    """The leaderboard's name for this GPU, if it has one. `gpus` are those that its problem lists."""
    listed = gpus or GPUS
    exact = [name for name in listed if name.upper() == gpu.upper()]
    pools = [name for name in listed if POOLS.get(name, name).partition("_")[0].upper() == gpu.upper()]
    return next(iter(exact + pools), None)


def with_header(source: str, leaderboard: str, gpu: str, gpus: Sequence[str] = ()) -> str:
    """The program with one `#!POPCORN` header. A GPU that the leaderboard lacks gets no `gpu` line."""
    directives = {"leaderboard": leaderboard, "gpu": listed_gpu(gpu, gpus)}
    # A name that would get the file refused is left to the command line, which gives both names too.
    header = [
        f"#!POPCORN {key} {name}\n" for key, name in directives.items() if name and BANNED not in name.lower()
    ]
    code = CODE_OR_END.search(source)
    assert code
    return "".join(header) + DIRECTIVE.sub("", source[: code.start()]) + source[code.start() :]


def with_launcher(source: str, leaderboard: str | None) -> str:
    """The program with the CUDA launcher inlined, which for a leaderboard uses the default stream."""
    # There, a program with streams or graphs would not do what was measured. `violation` refuses both.
    current = not leaderboard or BANNED in source.lower() or bool(GRAPH_CAPTURE.search(source))
    return inlining.inline(source, current_stream=current)


def as_submitted(source: str, leaderboard: str, gpu: str, gpus: Sequence[str] = ()) -> str:
    """The one file that is sent: the header, the notice, and the program with the launcher inlined."""
    if len(source) <= MAX_BYTES:  # A larger one is refused, and is slow to parse.
        source = with_launcher(source, leaderboard)
    return with_header(source if NOTICE in source else NOTICE + source, leaderboard, gpu, gpus)


def violation(submission: str) -> str | None:
    """Why the server would refuse this file, and what to do about it."""
    data = submission.encode(errors="replace")  # The judge refuses a program that is not valid text.
    if len(data) > MAX_BYTES:
        return f"the file has {len(data):,} bytes, and the leaderboard takes {MAX_BYTES:,} at most"
    for line in submission.splitlines():
        if BANNED in line.lower() and inlining.CURRENT_STREAM not in line:
            return f"the leaderboard refuses the letters '{BANNED}' anywhere; reword: {line.strip()[:120]}"
        if "cupy" in line and re.match(r"(import|from)\s+cupy\b", line.lstrip()):
            return "the leaderboard's server has no cupy; compile with evolve_cuda.compile_cuda"
    if inlining.CURRENT_STREAM in submission:
        return (
            f"the leaderboard refuses the letters '{BANNED}' anywhere, so a submission launches on the "
            "default stream, which a CUDA graph cannot capture; launch the kernels directly"
        )
    if LAUNCHER_AS_STRING.search(submission):
        return f"the leaderboard's server has no {inlining.MODULE}; use an import statement, which is inlined"
    return _kernelguard_violation(data)


def _kernelguard_violation(data: bytes) -> str | None:
    """kernelguard runs in a subprocess, since its regexes can backtrack badly and hold the GIL."""
    guard = "kernelguard, which the leaderboard runs,"
    command = [sys.executable, "-P", "-c", KERNELGUARD, str(KERNELGUARD_SECONDS)]
    try:
        done = subprocess.run(
            command, input=data, capture_output=True, timeout=KERNELGUARD_SECONDS, check=True
        )
    except subprocess.TimeoutExpired:
        return (
            f"{guard} does not finish reading it in {KERNELGUARD_SECONDS} s; "
            "remove very long words and long runs of blank lines"
        )
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
        raise UsageError(f"kernelguard did not run: {cause}. Try again, or reinstall it.") from None
    except OSError as error:
        raise UsageError(f"kernelguard did not start: {error.strerror}. Try again.") from None
    report = json.loads(done.stdout)
    if "error" in report:
        return f"{guard} cannot read it: {report['error'][:400]}"
    if report["should_filter"]:
        found = "; ".join(f"{m['pattern']}: {m.get('evidence', '')}" for m in report["matched_patterns"])
        return f"{guard} flags it: {found[:400]}"
    return None
