"""The check refuses no honest order of addition, and passes no miscount."""

import numpy as np
import pytest
import torch

from evolve.evaluator import tasks

TASK = tasks.load("vectorsum", torch.device("cpu"))
EXACT = [case for case in TASK.tests() if "data" in case]
ORDERS = {
    "pairwise": np.sum,
    "32 lanes": lambda x: np.pad(x, (0, -len(x) % 32)).reshape(-1, 32).cumsum(0)[-1].cumsum()[-1],
    "tiles of 256": lambda x: np.pad(x, (0, -len(x) % 256)).reshape(-1, 256).sum(1).cumsum()[-1],
}


def complaint(case, data, total):
    return TASK.mismatch(case, data, torch.tensor(total), TASK.reference(data))


@pytest.mark.parametrize("order", ORDERS)
def test_float32_passes_even_where_the_terms_cancel(order):
    case = {"size": 4096}
    for seed in range(200):
        x, out = TASK.generate(case, seed)
        for data in ((x, out), (x - x.mean(), out)):
            assert complaint(case, data, ORDERS[order](data[0].numpy())) is None


@pytest.mark.parametrize("case", EXACT, ids=lambda case: str(case["size"]))
def test_integers_add_exactly_in_sequence_and_any_one_shows(case):
    data = TASK.generate(case, 0)
    total, smallest = data[0].numpy().cumsum()[-1], data[0].abs().min().item()
    assert complaint(case, data, total) is None
    assert complaint(case, data, total + smallest) and complaint(case, data, total - smallest)
