import contextlib
from types import SimpleNamespace

import pytest
import synthetic
from hypothesis import settings

from evolve.evaluator import device
from evolve.executors.local import Local

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    if not device.cards():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests share judges, so they go to one process. So do all that share the Ray cluster."""
    from xdist.scheduler import LoadFileScheduling

    class ByFile(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return "executors" if nodeid.startswith("tests/executors/") else super()._split_scope(nodeid)

    return ByFile(config, log)


@pytest.fixture(autouse=True)
def no_model_from_the_environment(monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "EVOLVE_MODEL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def archive(tmp_path):
    return synthetic.empty(tmp_path / "run")


@pytest.fixture(scope="session")
def judge():
    with Local("vectorsum", device.CPU) as executor:
        yield executor


@pytest.fixture
def warm(judge, monkeypatch):
    """Runs share one real judge, which saves the seconds that each would take to start its own."""
    shared = {name: getattr(judge, name) for name in ("machine", "brief", "capacity", "submit")}
    borrowed = contextlib.nullcontext(SimpleNamespace(**shared, abandon=lambda: None))
    monkeypatch.setattr("evolve.executors.local.Local", lambda *_: borrowed)
