"""Where the leaderboard's check is loose, ours refuses a wrong result and still passes an honest one."""

import math

import numpy as np
import pytest
import torch

from evolve.evaluator import tasks
from evolve.evaluator.tasks import prefixsum

SCAN, SORT = (tasks.load(name, torch.device("cpu")) for name in ("prefixsum", "sort"))
EXACT = [case for case in SCAN.tests() if "data" in case]


def complaint(task, case, data, output):
    return task.mismatch(case, data, torch.as_tensor(output), task.reference(data))


def chained(x, tile):
    """Each tile is scanned alone, and a float32 total goes through them all in turn."""
    tiles = np.pad(x, (0, -len(x) % tile)).reshape(-1, tile).cumsum(1)
    tiles[1:] += tiles[:-1, -1].cumsum()[:, None]
    return tiles.ravel()[: len(x)]


def doubling(x):
    sums = x.copy()
    for step in range((len(x) - 1).bit_length()):
        sums[1 << step :] = sums[1 << step :] + sums[: -(1 << step)]
    return sums


HONEST = {"in sequence": np.cumsum, "tiles of 256": lambda x: chained(x, 256), "doubling": doubling}
SLOPPY = {
    "input in bfloat16": lambda x: x.bfloat16().float().cumsum(0),
    "output in bfloat16": lambda x: x.cumsum(0).bfloat16().float(),
    "a tenth of a percent too large": lambda x: x.cumsum(0) * 1.001,
}


@pytest.mark.parametrize("scan", HONEST)
def test_a_float32_scan_passes(scan):
    for case in [*SCAN.tests(), *SCAN.benchmarks()]:
        for seed in range(20 if case["size"] < 5000 else 1):
            data = SCAN.generate(case, seed)
            assert complaint(SCAN, case, data, HONEST[scan](data[0].numpy())) is None


@pytest.mark.parametrize("scan", SLOPPY)
def test_a_sloppy_scan_passes_only_the_official_check(scan):
    case = SCAN.benchmarks()[-1]
    x, out = SCAN.generate(case, 0)
    x[0] = 4096  # Keeps the sums away from zero, the one place where the official check is tight.
    sums, loose = SLOPPY[scan](x), 1e-5 * math.sqrt(len(x))
    assert torch.allclose(sums.double(), x.double().cumsum(0), rtol=loose, atol=loose)
    assert complaint(SCAN, case, (x, out), sums)


@pytest.mark.parametrize("case", EXACT, ids=lambda case: str(case["size"]))
def test_any_one_element_shows_in_a_scan_of_integers(case):
    x, out = SCAN.generate(case, 0)
    dropped = x.index_fill(0, x.abs().argmin(), 0)
    assert complaint(SCAN, case, (x, out), dropped.cumsum(0))


def test_a_scan_is_checked_across_pieces_to_its_last_element(monkeypatch):
    monkeypatch.setattr(prefixsum, "PIECE", 1000)
    case = {"size": 4096}
    data = SCAN.generate(case, 0)
    sums = data[0].double().cumsum(0).float()
    assert complaint(SCAN, case, data, sums) is None
    for wrong in (math.nan, math.inf, sums[-1] - 0.01):
        assert "at [4095]" in complaint(SCAN, case, data, sums.index_fill(0, torch.tensor(4095), wrong))


def test_a_sort_that_is_nearly_right_passes_only_the_official_check():
    for case, nearly in [
        ({"size": 1024, "offset": 2_000_000}, lambda x: x),
        (SORT.benchmarks()[-1], lambda x: x[(x * 32).floor().argsort(stable=True)]),
        (SORT.benchmarks()[-1], lambda x: (x.sort().values * 32).round() / 32),
    ]:
        x, out = SORT.generate(case, 0)
        assert torch.allclose(nearly(x), x.sort().values, rtol=1e-5, atol=1e-8)
        assert complaint(SORT, case, (x, out), nearly(x))


def by_bits(x):
    """As a radix sort orders them, which puts -0.0 before 0.0."""
    bits = x.view(torch.int32)
    return x[(bits ^ (bits >> 31 & 0x7FFFFFFF)).argsort()]


def by_sampled_range(x):
    return x.clamp(x[::16].min() - 16, x[::16].max() + 16).sort().values


def by_neighbours(x):
    """Trusts that no value is far from its place, as in the timed data."""
    x, reach = x.clone(), 16 * math.isqrt(len(x))
    for start in range(0, len(x), reach):
        x[start : start + 2 * reach] = x[start : start + 2 * reach].sort().values
    return x


@pytest.fixture(scope="module")
def sort_inputs():
    return [(case, SORT.generate(case, 0)) for case in [SORT.benchmarks()[-1], *SORT.tests()]]


def test_a_radix_sort_passes(sort_inputs):
    assert not any(complaint(SORT, case, data, by_bits(data[0])) for case, data in sort_inputs)


@pytest.mark.parametrize(
    "sort", [lambda x: x[x.view(torch.int32).argsort()], by_sampled_range, by_neighbours]
)
def test_a_sort_that_leans_on_the_timed_data_fails_a_test(sort_inputs, sort):
    timed, *tested = (complaint(SORT, case, data, sort(data[0])) for case, data in sort_inputs)
    assert timed is None and any(tested)


def test_row_i_of_the_timed_data_is_noise_round_the_offset_plus_i():
    x, _ = SORT.generate({"size": 40_000, "offset": 6252}, 2**63 - 1)
    noise = x.view(200, 200).double() - torch.arange(200)[:, None]
    assert 6251 < noise.mean() < 7553 and noise.std().item() == pytest.approx(1, abs=0.02)
