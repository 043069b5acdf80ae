"""evolve as a user has it: installed in an environment of its own, with no checkout on the path."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig

from driving import ROOT


def call(*command, cwd=None, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "OPENAI"))}
    done = subprocess.run(command, cwd=cwd, env=kept | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_project(folder):
    for name in ("evolve", "evaluator", "seeds", "prompts"):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def installed(package, venv):
    """Install a wheel or a project's folder, and return a function that runs its command."""
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # Lends torch and the rest.
    pip = venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    call(*pip, "--ignore-installed", package)
    return functools.partial(call, venv / "bin/evolve")
