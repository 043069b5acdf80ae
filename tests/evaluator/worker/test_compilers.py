"""When a worker lets go of the GPU. NVRTC is real."""

import contextlib

import pytest

from evolve.evaluator import off_gpu
from evolve.evaluator.formats.kernelbench import models
from evolve.evaluator.worker import compilers, launcher

PROBLEM = """
import torch

class Model(torch.nn.Module):
    pass

def get_init_inputs():
    return []
"""


@pytest.fixture
def events(monkeypatch):
    seen = []

    @contextlib.contextmanager
    def release():
        seen.append("released")
        yield
        seen.append("taken")

    monkeypatch.setattr(compilers, "setattr", monkeypatch.setattr, raising=False)  # To undo its wrapping.
    monkeypatch.setattr(off_gpu, "section", off_gpu.section)
    return seen, compilers.Compilers(release)


def test_a_model_is_built_with_the_gpu_released_and_what_it_compiles_is_kept(events):
    (seen, watched), problem = events, models.execute(PROBLEM)

    def model():
        launcher.build('extern "C" __global__ void mine() {}', ["--gpu-architecture=sm_90"], [])
        seen.append("built")
        return problem.Model()

    models.Runner(model, problem, models.Setup("cpu"))
    assert seen == ["released", "built", "taken"]
    assert ["mine" in each["ptx"] for each in watched._nvrtc] == [True]
