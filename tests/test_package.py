"""The layers of the package, and the package as it is installed."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from driving import ROOT

LAYERS = [  # A module may import from its own layer and from those after it.
    ("__init__", "__main__", "cli"),
    ("run", "report"),
    ("loop", "founding", "export", "documents"),
    ("budget", "referee"),
    ("proposers", "executors", "study"),
    ("prompting", "selection"),
    ("archive", "folders"),
    ("population",),
    ("store",),
    ("records", "settings", "features", "edits", "replies", "text", "threads"),
    ("program",),
    ("evaluator",),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way():
    files = {path: path.relative_to(ROOT).parts for path in (ROOT / "evolve").rglob("*.py")}
    files |= {path: ("evolve", *path.relative_to(ROOT).parts) for path in (ROOT / "evaluator").rglob("*.py")}
    upward = [
        f"{'/'.join(parts)} imports {name}"
        for path, parts in files.items()
        for name in imports(path, ".".join(parts[:-1]))
        if name.startswith("evolve.") and DEPTH[name.split(".")[1]] < DEPTH[parts[1].removesuffix(".py")]
    ]
    assert len(files) > 50 and not upward


def test_the_search_loads_no_heavy_library_until_it_needs_one():
    code = "import sys, evolve.cli, evolve.run; print({'torch', 'openai', 'optuna'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_in_an_empty_folder(tmp_path, kind):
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
    if kind == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", copy)  # Through the source distribution.
        (what,) = (copy / "dist").glob("*.whl")
    else:
        call("git", "init", copy)
        call("git", "add", ".", cwd=copy)
        call(
            "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test", cwd=copy
        )
        what = f"git+{copy.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))  # Lends torch and the rest.
    pip = venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    call(*pip, "--ignore-installed", what)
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
