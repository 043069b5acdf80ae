"""The GPU MODE leaderboard's rules for a submission."""

from __future__ import annotations

import re
from collections.abc import Sequence

MAX_BYTES = 1_000_000
GPUS = ("B200", "H100", "A100", "L4")
DIRECTIVE = re.compile(r"^(#|//)!POPCORN\b.*\n?", re.MULTILINE)


def is_ranked_on(gpu: str, gpus: Sequence[str] = ()) -> bool:
    """`gpus` are the cards of a leaderboard that names its own."""
    return gpu.upper() in map(str.upper, gpus or GPUS)


def with_header(source: str, leaderboard: str, gpu: str, gpus: Sequence[str] = ()) -> str:
    """The program under its directives, each once. A card with no leaderboard gets no `gpu` line."""
    header = f"#!POPCORN leaderboard {leaderboard}\n"
    if is_ranked_on(gpu, gpus):
        header += f"#!POPCORN gpu {gpu.upper()}\n"
    comments = re.match(r"(\s*#.*\n?)*", source)
    assert comments
    return header + DIRECTIVE.sub("", comments[0]) + source[comments.end() :]


def violation(submission: str) -> str | None:
    """Why the server would refuse this file, and what to do about it."""
    import kernelguard

    if re.search("[\ud800-\udfff]", submission):
        return "the file is not UTF-8: it holds half of a surrogate pair"
    if (size := len(submission.encode())) > MAX_BYTES:
        return f"the file has {size:,} bytes, and the leaderboard takes {MAX_BYTES:,} at most"
    for line in submission.splitlines():
        if "stream" in line.lower():
            return f"the leaderboard refuses the letters 'stream' anywhere; reword: {line.strip()[:120]}"
        if re.match(r"\s*(import|from)\s+cupy\b", line):
            return "the leaderboard's server has no cupy; compile with cuda.bindings.nvrtc"
    report = kernelguard.analyze_code(submission, compute_structural_hash=False)
    if report["should_filter"]:
        found = "; ".join(f"{m['pattern']}: {m.get('evidence', '')}" for m in report["matched_patterns"])
        return f"kernelguard, which the leaderboard runs, flags it: {found[:400]}"
    return None
