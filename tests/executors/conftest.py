"""One Ray cluster for all the tests that need one.

Ray probes outside addresses, so those tests run in a second pytest, in namespaces with only a loopback.
The first pytest passes their reports on as its own.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from driving import ROOT
from nodes import Nodes

from benchmarks.system import workers

REPORTS = os.getenv("EVOLVE_TEST_REPORTS")  # Set in the second pytest.


def needs_ray(item):
    named = getattr(item, "callspec", None) and item.callspec.params.get("executor") == "ray"
    return named or "nodes" in getattr(item, "fixturenames", ())


@cache
def run_cut_off(session):
    with tempfile.NamedTemporaryFile("r") as file:
        tests = [item.nodeid for item in session.items if needs_ray(item)]
        options = f"--tb={session.config.option.tbstyle}", "-p", "no:cacheprovider"
        done = subprocess.run(
            workers.cut_off(sys.executable, "-m", "pytest", *options, *tests),
            cwd=ROOT,
            env=os.environ | {"EVOLVE_TEST_REPORTS": file.name, "PYTEST_ADDOPTS": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        reports = defaultdict(list)
        for fields in map(json.loads, file):
            reports[fields["nodeid"]].append(pytest.TestReport._from_json(fields))
    return reports, done.stdout


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if REPORTS or not needs_ray(item):
        return None
    item.session._setupstate.teardown_exact(None)
    reports, output = run_cut_off(item.session)
    whole = any(report.when == "teardown" for report in reports[item.nodeid])
    unfinished = pytest.TestReport(item.nodeid, item.location, {}, "failed", output, "call")
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports[item.nodeid] if whole else [unfinished]:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_runtest_logreport(report):
    if REPORTS:
        with Path(REPORTS).open("a") as file:
            print(json.dumps(report._to_json()), file=file)


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    return workers.write_task(tmp_path_factory.mktemp("private") / "double")


@pytest.fixture(scope="session")
def nodes(task):
    with workers.ray_home():
        yield Nodes(unreadable=task.parent)
