"""Which code is the user's own, and so is copied into a run."""

from pathlib import Path

from evolve.evaluator.formats.function import code


def test_a_library_is_not_copied_wherever_it_is_installed(tmp_path, monkeypatch):
    for name, text in {
        "elsewhere/far_library/__init__.py": "SCALE = 2\n",
        "elsewhere/far_single.py": "",
        "elsewhere/far-1.dist-info/RECORD": "far_library/__init__.py,sha256=0,10\nfar_single.py,,\n",
        "elsewhere/far_mine.py": "import far_library\nimport far_single\nimport torch\n",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    assert list(code.files(["far_mine"])) == ["far_mine.py"]
