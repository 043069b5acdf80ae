"""Shows that a run ends within its budget plus 10%, or plus one evaluation if that is longer.

Each row is a real `evolve run` of one seed with 100 settings, of which each is a little faster than the last.
In the slow rows, every candidate takes 10 s to import. In the sanitizer's row, every candidate is right but
reads past its input, so that compute-sanitizer fails each leader in turn. That row needs a GPU.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from evolve.evaluator import device

KNOB = f"STEP = 100  # knob: {', '.join(map(str, range(1, 101)))}\n"
SLOW = f"""\
import time

{KNOB}
time.sleep(10)


def custom_kernel(data):
    time.sleep(STEP * 1e-4)
    return data[0].sum()
"""
OUT_OF_BOUNDS = f"""\
import torch
import triton
import triton.language as tl

{KNOB}

@triton.jit
def peek(x, out, n):
    tl.store(out, tl.load(x + n + 16))


def custom_kernel(data):
    x, out = data
    peek[(1,)](x, out, len(x))
    torch.cuda._sleep(STEP * 2000)
    return x.sum()
"""
SEEDS = {"slow": SLOW, "sanitizer": OUT_OF_BOUNDS}


def evolve(*arguments: object) -> str:
    command = [sys.executable, "-m", "evolve", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout


def measure(kind: str, gpu: str, budget: float, folder: Path) -> bool:
    (seed := folder / f"{kind}.py").write_text(SEEDS[kind])
    options = [
        "--gpu",
        gpu,
        "--seed-file",
        seed,
        "--budget",
        budget,
        "--proposers",
        "tuner",
        "--no-submission-rules",
    ]
    started = time.monotonic()
    output = evolve("run", "--task", "vectorsum", "--runs-dir", folder, "--name", kind, *options)
    seconds = time.monotonic() - started
    run = json.loads(evolve("show", folder / kind, "--json"))
    details = (
        json.loads(evolve("show", folder / kind, "--json", "--id", id))
        for id in {each["id"] for each in run["confirmations"]}
    )
    evaluations = [each for detail in details for each in detail["evaluations"]]
    longest = max((each["seconds"] for each in evaluations), default=0)
    failures = sum(each["mode"] == "sanitize" and each["status"] != "ok" for each in evaluations)
    allowed = budget + max(budget / 10, longest)
    print(f"{kind}: {seconds:.1f} s, {seconds / budget:.2f} times the budget; the limit is {allowed:.1f} s.")
    print(f"  The longest evaluation took {longest:.1f} s, and the sanitizer failed {failures} leaders.")
    print("".join(f"  | {line}\n" for line in output.splitlines()[-4:]))
    return seconds <= allowed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of: {', '.join(SEEDS)}")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--budget", type=float, default=60, help="in seconds")
    options = parser.parse_args()
    kinds = options.kinds or (["slow"] if device.find(options.gpu) == device.CPU else list(SEEDS))
    with tempfile.TemporaryDirectory() as folder:
        in_time = [measure(kind, options.gpu, options.budget, Path(folder)) for kind in kinds]
    sys.exit(not all(in_time))


if __name__ == "__main__":
    main()
