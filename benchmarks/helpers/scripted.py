"""A scripted endpoint that replies with distinct, correct programs, and searches that use it."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evolve.evaluator.protocol import UsageError
from evolve.storage import reading
from evolve.storage.records import Evaluation
from evolve.storage.store import Store
from tests.endpoint import Endpoint

from .programs import ROOT, SEEDS

SEED = SEEDS / "cpu_torch.py"


def reply(width: int) -> str:
    """The seed with another width. That is no knob there, so each reply is a new structure."""
    program = re.sub(r"(?m)^WIDTH = .*", f"WIDTH = {width}", SEED.read_text())
    return f"Fold the vector into rows of {width}.\n\n```python\n{program}```\n"


def endpoint(seconds: float = 0) -> Endpoint:
    """Its widths are multiples of 8."""
    widths = itertools.count(1032, 8)

    def answer(prompt: str) -> str:
        time.sleep(seconds)
        return reply(next(widths))

    return Endpoint(answer)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A folder for runs. The user's key and compile cache are left out of them."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("OPENAI_API_KEY", None)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        yield Path(folder)


def options(url: str, proposals: int) -> dict[str, Any]:
    return {
        "task": "vectorsum",
        "gpu": "cpu",
        "seed_file": str(SEED),
        "proposers": "llm",
        "base_url": url,
        "iterations": proposals,
        "max_tokens_total": 10**9,
    }


def call(name: str, *command: str | Path) -> float:
    """The command's wall time."""
    started = time.monotonic()
    try:
        done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise UsageError(f"Cannot start {command[0]}: {error.strerror}. Check the path.") from None
    if done.returncode:
        raise UsageError(f"{name} failed:\n{(done.stdout + done.stderr)[-1000:].strip()}")
    return time.monotonic() - started


def search(proposals: int, reply_seconds: float) -> tuple[float, list[Evaluation]]:
    """The wall time of an `evolve run`, and all that its judge did."""
    with scratch() as folder, endpoint(reply_seconds) as model:
        given = options(model.url, proposals) | {"runs_dir": folder, "name": "run"}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        seconds = call("evolve", sys.executable, "-m", "evolve", "run", *flags)
        with contextlib.closing(Store(folder / "run")) as store:
            evaluations = reading.evaluations(store)
    require_correct("evolve", [each.status for each in evaluations if each.mode == "screen"], proposals)
    return seconds, evaluations


def require_correct(name: str, statuses: list[str], proposals: int) -> None:
    """A program that fails or is skipped costs less, which would flatter its side."""
    if statuses != ["ok"] * (proposals + 1):
        right = statuses.count("ok")
        raise UsageError(f"{name} has {right} correct programs, not {proposals + 1}. Try `evolve doctor`.")
