"""`evolve.optimize`: a run and its export in one call."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .evaluator.formats.function import programs
from .evaluator.protocol import UsageError
from .run import Run
from .support.text import against_baseline

GAIN = 1.05  # At one shape, a kernel that is this many times as fast is worth an op.
log = logging.getLogger("evolve")


def optimize(
    target: Callable[..., Any] | str,
    examples: Sequence[Any] | None = None,
    *,
    runs_dir: str | Path = "runs",
    **options: Any,
) -> Any:
    """Search for a faster kernel for a function or a Module, and return a drop-in replacement.

    The target may also be named, as "MODULE:NAME". Each example is a tuple of arguments. It takes any
    option of a run, such as `backward=True` or `budget="5m"`. The replacement is also written to `op.py`
    in the run's folder. If nothing beats the original, it says so and returns the original.
    """
    from .evaluator.closeness import tensors
    from .evaluator.formats.function import embedding, loading
    from .export.op_runtime import load

    if isinstance(target, str) and ":" not in target:
        raise UsageError(
            f'optimize takes a function, a Module or "MODULE:NAME". For {target}, use Run.create.'
        )
    original, name, _ = loading.find(target)
    if options.get("gpu") is None and examples is not None and not any(t.is_cuda for t in tensors(examples)):
        options["gpu"] = "cpu"
    run = Run.create(runs_dir, task=target, examples=examples, **options)
    why = run.search(**options)
    if cause := _no_gain(run):
        log.warning(
            f"{name} is returned as it is, since {cause}. The search stopped: {why}. See {run.folder}."
        )
        return original
    written = run.export(path := run.folder / "op.py")
    for note in written.notes:
        log.info(note)
    replacement = getattr(load(f"evolve_op_{written.candidate.id}", path.read_text(encoding="utf-8")), name)
    return replacement(original) if embedding.is_module(original) else replacement


def _no_gain(run: Run) -> str | None:
    """Why the run's best is no better than the eager original, if it is not."""
    archive = run._archive
    if (best := run.best) is None:
        reasons = (f": {each.id} is {each.status} ({each.reason})" for each in run.candidates if each.reason)
        return "no kernel was confirmed" + next(reasons, "")
    if archive.source(best) == programs.eager(archive.problem.spec):
        return "no kernel was faster"
    result = archive.reported(best)
    eager_shares = archive.brief.facts.get("eager") or [1.0] * len(result.cases)
    if result.verdict == "faster" or any(
        GAIN * case.time_us < share * (case.baseline_us or 0)
        for case, share in zip(result.cases, eager_shares, strict=True)
    ):
        return None
    return f"the best kernel is {against_baseline(result, archive.brief.baseline_name)}"
