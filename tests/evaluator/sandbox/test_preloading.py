"""The libraries that a fork server imports for its workers."""

import os
import sys
from unittest import mock

import pytest

from evolve.evaluator.sandbox import preloading


@pytest.mark.parametrize(("driver_says", "is_imported"), [(preloading.NOT_INITIALIZED, True), (0, False)])
def test_a_library_is_preloaded_unless_it_starts_cuda(driver_says, is_imported, tmp_path, monkeypatch):
    (tmp_path / "heavy_library.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    driver = mock.Mock(**{"cuCtxGetCurrent.return_value": driver_says})
    with mock.patch.dict(os.environ), mock.patch("ctypes.CDLL", return_value=driver):
        preloading.preload(["not_installed", "heavy_library"], on_gpu=True)
    assert (sys.modules.pop("heavy_library", None) is not None) == is_imported
