"""A wrong result says where it is wrong, and how."""

import math

import pytest
import torch

from evolve.evaluator import closeness

RIGHT = torch.arange(1.0, 601).view(6, 100)


def changed(index, value, right=RIGHT):
    wrong = right.clone()
    wrong[index] = value
    return wrong


@pytest.mark.parametrize("piece", [closeness.PIECE, 64])
@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        (
            changed((..., slice(96, None)), math.nan),
            "they all lie at indices 96 to 99 of dimension 1, its tail; "
            "they are all NaN, as where nothing was written",
        ),
        (changed(2, 0), "they all lie at index 2 of dimension 0; they are all zero"),
        (RIGHT * 0.5, "they are all about 0.5 times what they should be"),
        (-RIGHT, "they are all about -1 times what they should be"),
        (
            changed((slice(0, 2), slice(10, 20)), -7),
            "they all lie at indices 0 to 1 of dimension 0, and at indices 10 to 19 of dimension 1",
        ),
        (RIGHT.flip(1).roll(1, 0) * torch.tensor([1, -1]).repeat(50), ""),
        (changed((3, 3), 0), ""),
    ],
)
def test_the_pattern_is_named_where_there_is_one(output, pattern, piece, monkeypatch):
    monkeypatch.setattr(closeness, "PIECE", piece)
    reason = closeness.difference(output, RIGHT, rtol=1e-3)
    assert reason.partition(" (")[2].removesuffix(")") == pattern


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.uint8,
        torch.uint32,
        torch.int64,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.complex64,
    ],
)
def test_every_dtype_has_its_place_named(dtype):
    right = torch.ones(40)
    wrong = changed(slice(32, None), 0, right)
    assert "indices 32 to 39 of dimension 0, its tail" in closeness.difference(
        wrong.to(dtype), right.to(dtype)
    )
