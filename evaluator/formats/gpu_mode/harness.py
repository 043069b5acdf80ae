"""Infers from the source of a GPU MODE problem's eval.py how it times a call and passes arguments."""

import re
from dataclasses import dataclass
from typing import Any

from ...protocol import Timing


@dataclass(frozen=True)
class Harness:
    text: str  # Empty if the problem has no eval.py.

    @property
    def timing(self) -> Timing:
        if self._has(r"CUDAGraph\(|do_bench_cudagraph\("):
            return "graph"
        if self._has(r"\.elapsed_time\("):
            return "fill" if self._has(r"clear_l2\w*\(") else "bare"
        return "wall" if self._has(r"perf_counter(_ns)?\(") else "fill"

    def passes(self, value: Any) -> Any:
        """The value as `generate_input` gets it.

        The server prints each case, and the harness reads back integers and words. So `False` arrives as
        the word "False", which is true: on the leaderboard, TriMul's masks are all ones.
        """
        if not (isinstance(value, bool | str) and self._has(r"\bint\(val")):
            return value
        word = str(value)
        if re.fullmatch(r"[+-]?[0-9]{1,100}", word):
            return int(word)
        if word.lower() in ("true", "false"):
            spelling = word.lower() if self._has(r"val\w*\.lower\(\)") else word
            if self._has(f"[\"']{spelling}[\"']|literal_eval"):
                return word.lower() == "true"
        return word

    def _has(self, pattern: str) -> bool:
        return any(re.search(pattern, line.partition("#")[0]) for line in self.text.splitlines())
