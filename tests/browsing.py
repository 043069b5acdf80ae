"""The benchmarks' browser, for a test that is skipped without one."""

import shutil

import pytest

from benchmarks.helpers import browser


def chromium():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    return browser.chromium()
