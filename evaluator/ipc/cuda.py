"""The CUDA driver's calls, with errors raised."""

from typing import Any


def api() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    error, *values = getattr(api(), name)(*arguments)
    if error:
        raise RuntimeError(f"{name}: {error.name}")
    return values[0] if len(values) == 1 else values
