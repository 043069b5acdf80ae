"""From what `run` returns to the definition's outputs. An exported op holds a copy of this file."""

from collections.abc import Mapping
from typing import Any

import torch


def as_outputs(result: Any, dtypes: Mapping[str, str], device: torch.device) -> list[torch.Tensor]:
    """In the definition's order. Raises `ValueError` for a result that does not hold them."""
    if isinstance(result, dict):
        values = [result.get(name) for name in dtypes]
    else:
        values = list(result) if isinstance(result, tuple | list) else [result]
    if len(values) != len(dtypes) or not all(isinstance(each, torch.Tensor | int | float) for each in values):
        kinds = ", ".join(type(each).__name__ for each in values[:20])
        raise ValueError(f"returned ({kinds}), and the definition's outputs are ({', '.join(dtypes)})")
    return [
        each
        if isinstance(each, torch.Tensor)
        else torch.tensor(each, dtype=getattr(torch, dtype), device=device)
        for each, dtype in zip(values, dtypes.values(), strict=True)
    ]
