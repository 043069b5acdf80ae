import contextlib

import pytest

from evolve.evaluator import device
from evolve.evaluator.client import Evaluator


@pytest.fixture(scope="package", autouse=True)
def fresh_compile_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("caches")))
        yield


@pytest.fixture(scope="package")
def cpu(fresh_compile_caches):
    with contextlib.closing(Evaluator("vectorsum", device.CPU)) as evaluator:
        yield evaluator


@pytest.fixture(scope="package")
def gpu(fresh_compile_caches):
    with contextlib.closing(Evaluator("vectorsum", device.find("auto"))) as evaluator:
        yield evaluator
