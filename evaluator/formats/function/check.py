"""How close a result must be to the original's: within a few roundings, or a few times its own error."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ... import rounding
from ...closeness import difference, is_inexact, pairs, pieces

ROUNDINGS = 4
# One rounding. For float32 and float64 it is more, to allow for a GPU's fast exp and for long sums.
UNITS = {
    torch.float16: 2**-11,
    torch.bfloat16: 2**-8,
    torch.float32: 5e-6,
    torch.complex64: 5e-6,
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
}
SAMPLE = 1 << 16


@dataclass(frozen=True)
class Error:
    """The original's own, against float64."""

    largest: float = 0.0  # Beyond one rounding of the element.
    rms: float = 0.0


def measure(expected: Any, exact: Any, known: dict[str, Error]) -> None:
    """Raise the errors in `known`, by place, to those seen here."""
    for place, precise, wanted in pairs(exact, expected) if exact is not None else ():
        if is_inexact(wanted) and wanted.numel():
            beyond = (
                ((a - b).abs() - _unit(wanted) * b.abs()).nan_to_num(0, 0, 0)
                for a, b in pieces(wanted, precise)
            )
            largest, before = max(float(piece.max()) for piece in beyond), known.get(place, Error())
            known[place] = Error(max(before.largest, largest), max(before.rms, _rms(wanted, precise)))


def mismatch(output: Any, expected: Any, errors: dict[str, Error], finite_only: bool) -> str | None:
    """Each element is held to a bound, and so is their root mean square, which shows a small bias."""
    for place, got, wanted in pairs(output, expected):
        if is_inexact(wanted) and wanted.numel():
            unit, error = _unit(wanted), errors.get(place, Error())
            atol = max(ROUNDINGS * unit * _typical(wanted), rounding.MULTIPLE * error.largest)
            wrong = difference(got, wanted, ROUNDINGS * unit, atol, finite_only)
            if not wrong and wanted.itemsize > 1:
                allowed = max(2 * unit * _rms(wanted), rounding.MULTIPLE * error.rms, _smallest_step(wanted))
                if (rms := _rms(got, wanted)) > allowed:
                    wrong = f"the root mean square of the error is {rms:.3g}, and may be {allowed:.3g}"
        else:
            wrong = difference(got, wanted)
        if wrong:
            return f"in result{place}, {wrong}"
    return None


def _unit(tensor: torch.Tensor) -> float:
    return UNITS.get(tensor.dtype, UNITS[torch.bfloat16])


def _smallest_step(tensor: torch.Tensor) -> float:
    limits = torch.finfo(tensor.dtype)
    return limits.tiny * limits.eps


def _typical(tensor: torch.Tensor) -> float:
    """The median magnitude. A mean would follow the few large elements, such as a loss's one-hot gradient."""
    flat = tensor.detach().reshape(-1)
    (sample,) = next(pieces(flat[:: max(1, len(flat) // SAMPLE) | 1]))
    sample = sample.abs()[sample.isfinite() & (sample != 0)]
    return max(float(sample.median()) if len(sample) else 0.0, torch.finfo(tensor.dtype).tiny)


def _rms(tensor: torch.Tensor, origin: torch.Tensor | None = None) -> float:
    parts = (a for (a,) in pieces(tensor)) if origin is None else (a - b for a, b in pieces(tensor, origin))
    norms = (
        float(torch.linalg.vector_norm(part.abs().nan_to_num(0, 0, 0), dtype=torch.float64)) for part in parts
    )
    return math.hypot(*norms) / math.sqrt(tensor.numel())
