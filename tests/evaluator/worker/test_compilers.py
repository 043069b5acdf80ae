"""What a worker's compilers do about the GPU while they wait."""

import subprocess
import sys

from driving import ROOT


def test_waiting_for_a_file_lock_on_a_build_frees_the_gpu(tmp_path):
    """torch locks a build so from 2.14 on. The builder finishes only once it has had the GPU."""
    code = f"""
import contextlib
from torch.utils._filelock import FileLock
from evolve.evaluator.compilers import Compilers

@contextlib.contextmanager
def off_gpu():
    builder.release()
    yield

builder = FileLock({str(tmp_path / "lock")!r})
builder.acquire()
Compilers(off_gpu)
with FileLock({str(tmp_path / "lock")!r}, timeout=5):
    pass
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60, cwd=ROOT)
