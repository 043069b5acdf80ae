import pytest
import synthetic
from hypothesis import settings

from evolve import run
from evolve.evaluator import device
from evolve.executors.local import Local

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    if not device.cards():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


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
    executor = Local("vectorsum", device.CPU)
    yield executor
    executor.abandon()


@pytest.fixture
def warm(judge, monkeypatch):
    """Runs share one real judge, which saves the seconds that each would take to start its own."""

    class Borrowed:
        machine, brief, capacity, submit = judge.machine, judge.brief, judge.capacity, judge.submit

        def abandon(self):
            pass

    monkeypatch.setattr(run, "Local", lambda *_: Borrowed())
