"""Running the command as a user does, and small CPU programs to give it."""

import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SUM = "def custom_kernel(data):\n    return data[0].sum()\n"
SLOW = "import time\n\nWAIT = 0.02\n\n\n" + SUM.replace("return", "time.sleep(WAIT)\n    return")
# Any K but 0 clearly loses, so noise in a screening never costs a test the seconds of a confirmation.
SLOWER_WITH_K = "import time\n\n\n" + SUM.replace("return", "time.sleep(0.015 if K else 0)\n    return")
NO_TIME_TO_COMPILE = "--budget", "89s"  # With more, a run of a user's task also times `torch.compile`.
WRONG = "def custom_kernel(data):\n    return data[0][1:].sum()\n"


def start(*arguments, stdout=subprocess.PIPE, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "evolve", *map(str, arguments)],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}
        | variables,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def evolve(*arguments, status=0, **variables):
    """Standard output, or with status 2 the error."""
    process = start(*arguments, **variables)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status and "Traceback" not in errors, output + errors
    return errors if status == 2 else output


def on_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    process = start(*arguments, stdout=theirs, **{"TERM": "xterm", "NO_COLOR": ""} | variables)
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError):  # How a terminal ends.
        while part := os.read(ours, 65536):
            output += part
    os.close(ours)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    return output.decode()


def shown(*arguments):
    return json.loads(evolve("show", *arguments, "--json"))


def saved(name, text):
    Path(name).write_text(text)
    return name


def fenced(source, idea="a scripted reply"):
    return f"Idea: {idea}\n```python\n{source}```\n"
