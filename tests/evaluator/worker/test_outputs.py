"""An output may be a view with gaps, such as rows that are padded for alignment."""

import contextlib

import pytest

from evolve.evaluator import device
from evolve.evaluator.client import Evaluator
from evolve.evaluator.protocol import Job

PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x[:, None] + x[:510]


def get_inputs():
    return [torch.rand({rows})]


def get_init_inputs():
    return []
"""
PADDED = """\
import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return (x[:, None] + x[:512])[:, {columns}]
"""


@pytest.mark.parametrize(
    ("gpu", "rows"), [("cpu", 600), pytest.param("auto", 1 << 20, marks=pytest.mark.gpu)]
)
def test_padded_rows_are_judged_by_their_values_and_hide_no_time(tmp_path, gpu, rows):
    (task := tmp_path / "outer_sum.py").write_text(PROBLEM.format(rows=rows))
    with contextlib.closing(Evaluator(str(task), device.find(gpu))) as judge:
        right, shifted = (judge.evaluate(Job(PADDED.format(columns=each))) for each in (":510", "2:"))
    assert (right.status, shifted.status) == ("ok", "wrong"), right.reason
