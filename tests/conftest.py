import contextlib
import functools
import gc
import os
from types import SimpleNamespace

import pytest
import synthetic
from hypothesis import settings

from evolve.evaluator import device
from evolve.executors.local import Local
from evolve.support.threads import spawn

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Probing the compiler takes each process 3 to 10 s.
# They take half a minute or more. Started last, one of them would leave the other process idle.
SLOW_FILES = (
    "test_run",
    "test_whole_model",
    "test_new_task",
    "test_llm",
    "test_corpus",
    "test_op",
    "test_kills",
)


def pytest_configure():
    """Each test process times on its own cores. torch counts them, so this precedes its import."""
    if (worker := os.getenv("PYTEST_XDIST_WORKER")) and not device.cards():
        cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % count :: count] or cores)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Otherwise each full garbage collection walks through all of torch and transformers, for a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports leaks as Python ends.


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES and item.path.parent.name != "executors")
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

    config.option.loadscopereorder = False
    return ByFile(config, log)


@pytest.fixture(scope="session", autouse=True)
def own_cpu_lock(tmp_path_factory):
    """Test processes do not wait for each other to time on the CPU. On a GPU they have to."""
    with pytest.MonkeyPatch.context() as patch:
        if os.getenv("PYTEST_XDIST_WORKER") and not device.cards():
            patch.setenv("EVOLVE_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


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


@pytest.fixture(scope="session")
def judged_once(judge):
    """Many runs start from the same seed, whose confirmation takes seconds. They share its real result."""
    first = functools.cache(judge.submit)
    return lambda job: spawn(first(job).result)


@pytest.fixture
def warm(judge, judged_once, monkeypatch):
    """Runs share one real judge, which saves the seconds that each would take to start its own."""
    shared = {name: getattr(judge, name) for name in ("machine", "brief", "capacity")}
    borrowed = contextlib.nullcontext(SimpleNamespace(**shared, submit=judged_once, abandon=lambda: None))
    monkeypatch.setattr("evolve.executors.local.Local", lambda *_: borrowed)
