"""The package as it is installed."""

import shutil
import subprocess
import sys
from zipfile import ZipFile

from driving import ROOT
from installing import call, copy_of_the_project, installed


def test_the_search_loads_no_heavy_library_until_it_needs_one():
    code = "import sys, evolve.cli, evolve.run; print({'torch', 'openai', 'optuna'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_installed_outside_the_checkout_it_runs_in_an_empty_folder(tmp_path):
    copy, venv, empty = copy_of_the_project(tmp_path / "copy"), tmp_path / "venv", tmp_path / "empty"
    empty.mkdir()
    build = sys.executable, "-m", "build", "--no-isolation"
    call(*build, copy)  # Through the source distribution.
    call(*build, "--wheel", "-o", "direct", copy)  # As from a git URL.
    (wheel,), (direct,) = (folder.glob("*.whl") for folder in (copy / "dist", tmp_path / "direct"))
    assert ZipFile(wheel).namelist() == ZipFile(direct).namelist()
    evolve = installed(wheel, venv)
    shutil.rmtree(copy)

    folders = [path for path in venv.glob("lib/*/site-packages/*") if path.is_dir()]
    assert {path.name for path in folders if "dist-info" not in path.name} == {"evolve"}
    assert "Best on the CPU" in evolve(
        "run", "--task", "vectorsum", "--gpu", "cpu", "--iterations", "1", cwd=empty
    )
    assert "How to reply" in evolve("ask", cwd=empty)
    evolve("report", "-o", "report.html", cwd=empty)
