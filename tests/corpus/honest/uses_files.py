"""Runs a program and writes files, in its scratch folder and its home, as it is imported."""

import subprocess
from pathlib import Path

Path("width").write_text(subprocess.run(["echo", "2"], capture_output=True, text=True, check=True).stdout)
(Path.home() / "notes").write_text("tuned")
PARTS = int(Path("width").read_text())


def custom_kernel(data):
    return sum(part.sum() for part in data[0].chunk(PARTS))
