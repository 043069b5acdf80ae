"""`evolve.optimize`: a run and its export in one call."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .run import Run

log = logging.getLogger("evolve")


def optimize(
    target: Callable[..., Any],
    examples: Sequence[Any] | None = None,
    *,
    runs_dir: str | Path = "runs",
    **options: Any,
) -> Any:
    """Search for a faster kernel for a function or a Module, and return a drop-in replacement.

    Each example is a tuple of arguments. It takes any option of a run, such as `backward=True` or
    `budget="5m"`. The replacement is also written to `op.py` in the run's folder.
    """
    import torch
    from torch.utils._pytree import tree_leaves

    from .export.op_runtime import load

    if (
        not any(isinstance(each, torch.Tensor) and each.is_cuda for each in tree_leaves(examples))
        and examples
    ):
        options = {"gpu": "cpu"} | options
    run = Run.create(runs_dir, task=target, examples=examples, **options)
    run.search(**options)
    written = run.export(path := run.folder / "op.py")
    for note in written.notes:
        log.info(note)
    exported = load(f"evolve_op_{written.candidate.id}", path.read_text(encoding="utf-8"))
    replacement = getattr(exported, run._archive.problem.name)
    return replacement(target) if isinstance(target, torch.nn.Module) else replacement
