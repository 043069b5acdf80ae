"""The package as it is installed."""

import os
import shutil
import subprocess
import sys
import sysconfig
from zipfile import ZipFile

from driving import ROOT


def test_the_search_loads_no_heavy_library_until_it_needs_one():
    code = "import sys, evolve.cli, evolve.run; print({'torch', 'openai', 'optuna'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_installed_outside_the_checkout_it_runs_in_an_empty_folder(tmp_path):
    copy, venv, empty = (tmp_path / name for name in ("copy", "venv", "empty"))
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "OPENAI"))
    }

    def call(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    empty.mkdir()
    for name in ("evolve", "evaluator", "seeds", "prompts"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    call(sys.executable, "-m", "build", "--no-isolation", copy)  # Through the source distribution.
    call(
        sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", "direct", copy
    )  # As from a git URL.
    (wheel,), (direct,) = (folder.glob("*.whl") for folder in (copy / "dist", tmp_path / "direct"))
    assert ZipFile(wheel).namelist() == ZipFile(direct).namelist()
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # Lends torch and the rest.
    pip = venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    call(*pip, "--ignore-installed", wheel)
    shutil.rmtree(copy)

    assert {path.name for path in packages.glob("*/") if path.is_dir() and "dist-info" not in path.name} == {
        "evolve"
    }
    evolve = venv / "bin/evolve"
    assert "Best on the CPU" in call(
        evolve, "run", "--task", "vectorsum", "--gpu", "cpu", "--iterations", "1", cwd=empty
    )
    assert "How to reply" in call(evolve, "ask", cwd=empty)
    call(evolve, "report", "-o", "report.html", cwd=empty)
