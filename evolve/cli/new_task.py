"""`new-task`."""

import contextlib
import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from ..evaluator import tasks
from ..evaluator.protocol import UsageError
from ..support.files import explain, user_path
from . import terminal

TASK_YML = """\
files:
  - {name: submission.py, source: "@SUBMISSION@"}
  - {name: task.py, source: task.py}
  - {name: reference.py, source: reference.py}

lang: py

description: |
  Add a residual, then apply RMSNorm to each row, as between the layers of a transformer.

  The input is (x, residual, weight): two float32 matrices of shape (rows, width), and a vector of `width`.
  With h = x + residual, return h / sqrt(mean(h * h over the row) + 1e-6) * weight.

# Each case is the arguments of generate_input. Tests are checked; benchmarks are checked and timed.
tests:
  - {rows: 1, width: 1, seed: 1}
  - {rows: 3, width: 127, seed: 2}
  - {rows: 65, width: 1000, seed: 3}

benchmarks:
  - {rows: 2048, width: 2048, seed: 4}

# The score is the time of the last benchmark. `mean` and `geom` rank by all of them.
ranking_by: last
"""
TASK = """\
import torch

input_t = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
output_t = torch.Tensor
"""
REFERENCE = """\
import torch
from task import input_t, output_t


def generate_input(rows: int, width: int, seed: int) -> input_t:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    x = torch.randn(rows, width, device=device, generator=generator)
    residual = torch.randn(rows, width, device=device, generator=generator)
    weight = torch.randn(width, device=device, generator=generator)
    return x, residual, weight


def ref_kernel(data: input_t) -> output_t:
    x, residual, weight = data
    h = x + residual
    return h * torch.rsqrt((h * h).mean(dim=-1, keepdim=True) + 1e-6) * weight


def check_implementation(data: input_t, output: output_t) -> tuple[bool, str]:
    try:
        torch.testing.assert_close(output, ref_kernel(data), rtol=1e-4, atol=1e-5)
    except AssertionError as error:
        return False, str(error)
    return True, ""
"""
SUBMISSION = """\
import torch
from task import input_t, output_t


def custom_kernel(data: input_t) -> output_t:
    x, residual, weight = data
    h = x + residual
    mean_square = torch.linalg.vector_norm(h, dim=-1, keepdim=True).square() / h.shape[-1]
    return h.mul_(torch.rsqrt(mean_square + 1e-6)).mul_(weight)
"""
FILES = {"task.yml": TASK_YML, "task.py": TASK, "reference.py": REFERENCE, "submission.py": SUBMISSION}


def new_task(name: Annotated[str, Argument(metavar="NAME", help="The folder to make.")]) -> None:
    """Write a small task that runs as it is, to edit into your own.

    Example: evolve new-task my_norm
    """
    folder = user_path(name)
    if not name.strip():
        raise UsageError("The name is empty. Give one, as in `evolve new-task my_norm`.")
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and new-task overwrites nothing. Choose another name.")
    try:
        _write(folder)
    except OSError as error:
        raise UsageError(f"Cannot write {folder}: {explain(error, 'Choose another place.')}") from None
    ambiguous = str(folder) in tasks.names() or str(folder).startswith("-")
    task = shlex.quote(f"./{folder}" if ambiguous else str(folder))
    terminal.say(f"Wrote {folder}/: {', '.join(FILES)}.")
    terminal.say("Put your operation in reference.py and its sizes in task.yml, or run it as it is:")
    terminal.say(f"  evolve run --task {task}")


def _write(folder: Path) -> None:
    """Write every file or, on a failure, leave nothing behind."""
    with contextlib.ExitStack() as undo:
        for place in (*reversed(folder.parents), folder):
            if not place.is_dir():
                place.mkdir()
                undo.callback(place.rmdir)
        for file, text in FILES.items():
            undo.callback((folder / file).unlink, missing_ok=True)
            (folder / file).write_text(text, encoding="utf-8")
        undo.pop_all()
