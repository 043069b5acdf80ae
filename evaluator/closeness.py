"""Compares two tensors of one shape, a piece at a time, so that a large one needs little more memory."""

import torch

PIECE = 1 << 26


def difference(output: torch.Tensor, expected: torch.Tensor, rtol: float = 0, atol: float = 0) -> str | None:
    """Describe the errors above `atol + rtol * |expected|`, if there are any. A NaN matches only a NaN."""
    wrong, first = 0, None
    pieces = zip(output.reshape(-1).split(PIECE), expected.reshape(-1).split(PIECE), strict=True)
    for number, (got, wanted) in enumerate(pieces):
        if torch.equal(got, wanted):
            continue
        if got.is_floating_point() and got.itemsize < 4:
            got, wanted = got.float(), wanted.float()
        inexact = got.is_floating_point() or got.is_complex()
        far = ~torch.isclose(got, wanted, rtol, atol, equal_nan=True) if inexact else got != wanted
        if far.any():
            wrong += int(far.count_nonzero())
            at = int(far.view(torch.uint8).argmax())
            first = first or (number * PIECE + at, got[at].item(), wanted[at].item())
    if first is None:
        return None
    index = [int(i) for i in torch.unravel_index(torch.tensor(first[0]), expected.shape or (1,))]
    tolerance = f"by more than {atol:.3g} + {rtol:.3g} * |expected|" if rtol or atol else "from the reference"
    return (
        f"{wrong:,} of {expected.numel():,} elements differ {tolerance}; "
        f"the first, at {index}, is {first[1]:.9g} and should be {first[2]:.9g}"
    )
