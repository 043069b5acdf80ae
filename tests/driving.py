"""Running the command as a user does, and small CPU programs to give it."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SUM = "def custom_kernel(data):\n    return data[0].sum()\n"
SLOW = "import time\n\nWAIT = 0.02\n\n\n" + SUM.replace("return", "time.sleep(WAIT)\n    return")
WRONG = "def custom_kernel(data):\n    return data[0][1:].sum()\n"


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "evolve", *map(str, arguments)],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}
        | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def evolve(*arguments, status=0, **variables):
    """Standard output, or with status 2 the error."""
    process = start(*arguments, **variables)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == status and "Traceback" not in errors, output + errors
    return errors if status == 2 else output


def shown(*arguments):
    return json.loads(evolve("show", *arguments, "--json"))


def saved(name, text):
    Path(name).write_text(text)
    return name


def fenced(source, idea="a scripted reply"):
    return f"Idea: {idea}\n```python\n{source}```\n"
