"""What a worker's compilers do about the GPU while they wait."""

import subprocess
import sys

from driving import ROOT


def test_waiting_for_another_workers_build_frees_the_gpu(tmp_path):
    """The builder needs the GPU to finish. torch locks a build in one way before 2.14, and another after."""
    code = f"""
import contextlib
from torch.utils._filelock import FileLock
from torch.utils.file_baton import FileBaton
from evolve.evaluator.worker.compilers import Compilers

@contextlib.contextmanager
def off_gpu():
    builder.release()
    yield

builder = FileLock({str(tmp_path / "lock")!r})
builder.acquire()
Compilers(off_gpu)
with FileLock({str(tmp_path / "lock")!r}, timeout=5):
    pass

builder = FileBaton({str(tmp_path / "baton")!r})
assert builder.try_acquire()
FileBaton({str(tmp_path / "baton")!r}).wait()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60, cwd=ROOT)
