"""The libraries that a fork server imports for its workers."""

import importlib.util
import os
import sys
from unittest import mock

import pytest

from evolve.evaluator import formats
from evolve.evaluator.sandbox import preloading


@pytest.mark.parametrize(("driver_says", "is_imported"), [(preloading.NOT_INITIALIZED, True), (0, False)])
def test_a_library_is_preloaded_unless_it_starts_cuda(driver_says, is_imported, tmp_path, monkeypatch):
    (tmp_path / "heavy_library.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    driver = mock.Mock(**{"cuCtxGetCurrent.return_value": driver_says})
    with mock.patch.dict(os.environ), mock.patch("ctypes.CDLL", return_value=driver):
        preloading.preload(["not_installed", "heavy_library"], on_gpu=True)
    assert (sys.modules.pop("heavy_library", None) is not None) == is_imported


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({"compile": False}, []), ({"compile": False, "backward": True}, ["fx"]), ({}, ["_inductor"])],
)
def test_a_function_names_the_parts_of_torch_that_its_workers_need(options, wanted):
    problem = formats.find("torch.nn.functional:silu", args="f32[8]", **options)
    modules = formats.get(problem.format).slow_imports(problem)
    assert [name.split(".")[1] for name in modules] == ["nn", *wanted]
    assert all(map(importlib.util.find_spec, modules))  # `preload` would pass over a name that has gone.
