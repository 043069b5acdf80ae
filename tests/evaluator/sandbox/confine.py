"""A fork server for the sandbox's tests: runs each snippet that it reads, and prints the supervisor's report.

It changes user only after its imports, since the interpreter may lie where that user cannot read.
"""

import ctypes  # noqa: F401
import json
import mmap  # noqa: F401
import os
import subprocess  # noqa: F401
import sys
from pathlib import Path

import psutil
import pyseccomp  # noqa: F401

from evolve.evaluator.sandbox import layers, linux, supervisor, view
from evolve.evaluator.sandbox.forkserver import ForkServer

SET_DUMPABLE = 4  # As after a login. Without it, a process that has changed user cannot map its ids.

user, folder = int(sys.argv[1]), Path(sys.argv[2])
view.SYSTEM += (str(folder / "system"),)
supervisor.MEMORY_SHARE = (256 << 20) / psutil.virtual_memory().total
if user != os.getuid():
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    linux.prctl(SET_DUMPABLE, 1)


def work(channel):
    exec(channel.receive()["code"], {})


forks = ForkServer(work, lambda: None, [folder / "home", folder / "system" / "runs"])
print(json.dumps(layers.missing(forks.layers)), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    sandbox = forks.spawn(folder / "cache" / request["cache"])
    sandbox.channel.send(request)
    print(json.dumps(sandbox.end(request["patience"])), flush=True)
