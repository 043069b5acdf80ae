"""Does a job on the user's step in a fresh process, so that a crash there becomes a message here."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..evaluator.protocol import Json, UsageError
from ..evaluator.sandbox import view

TOO_LARGE = "Give it a smaller batch, or free the memory that other processes hold."
# Sets iterate in one order in every process, and torch's profiler keeps quiet.
DEFAULTS = {"PYTHONHASHSEED": "0", "KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def run(job: str, step: str, folder: Path, /, **arguments: Any) -> Json:
    """Call `job`, a function of this package as `module:name`, with the loaded step and the `arguments`."""
    with tempfile.TemporaryDirectory(prefix="evolve-") as scratch:
        request, reply = Path(scratch, "request.json"), Path(scratch, "reply.json")
        request.write_text(json.dumps({"job": job, "step": step, "arguments": arguments}))
        status = subprocess.call(
            [*view.python_command(__name__), request, reply],
            cwd=folder,
            env=DEFAULTS | dict(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=2,  # What the step prints is no part of the command's answer.
        )
        if not reply.exists():
            raise UsageError(_why_it_ended(step, status))
        answer: Json = json.loads(reply.read_text())
    if "error" in answer:
        raise UsageError(answer["error"])
    return answer


def _why_it_ended(step: str, status: int) -> str:
    if status == -signal.SIGKILL:
        return f"{step} was killed, most likely since it does not fit in memory. {TOO_LARGE}"
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return f"The process that ran {step} {how}. Check that the step runs by itself."


def _serve(request: Json) -> Json:
    import torch

    from .step import Step

    try:
        job = pkgutil.resolve_name(f"{__package__}.{request['job']}")
        answer: Json = job(Step(request["step"]), **request["arguments"])
    except UsageError as error:
        return {"error": str(error)}
    except (torch.OutOfMemoryError, MemoryError):
        return {"error": f"{request['step']} leaves too little memory to measure it. {TOO_LARGE}"}
    return answer


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is for the command to report.
    _request, _reply = map(Path, sys.argv[1:])
    _reply.write_text(json.dumps(_serve(json.loads(_request.read_text()))))
