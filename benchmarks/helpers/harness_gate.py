"""The `sitecustomize` of a harness run, which pauses its worker just before it imports the submission.

It leaves no import hook behind. Its socket to the benchmark script closes when the worker ends.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import sys


class Gate:
    def find_spec(self, name: str, *_: object) -> None:
        if name != "submission":
            return
        sys.meta_path.remove(self)
        warm_up()
        line = socket.socket(socket.AF_UNIX)
        line.connect("gate")
        if not line.recv(1):  # The script is gone.
            os.killpg(0, signal.SIGKILL)
        line.detach()


def warm_up() -> None:
    """The first check takes seconds: it starts CUDA, loads torch's kernels and imports its compiler."""
    reference = importlib.import_module("reference")
    data = reference.generate_input(**json.loads(os.environ["GATE_CASE"]))
    reference.check_implementation(data, reference.ref_kernel(data))
    if os.getenv("GATE_TRITON"):
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("triton.runtime.cache").triton_key()


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Gate())
