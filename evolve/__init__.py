"""evolve: an evolutionary optimizer for GPU kernels. `docs/agents.md` describes this API."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .evaluator.protocol import UsageError
    from .optimizing import optimize
    from .run import Run

__all__ = ["Run", "UsageError", "optimize"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the judge's processes load nothing of the search."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import optimizing, run

    return getattr(optimizing if name == "optimize" else run, name)
