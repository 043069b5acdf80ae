"""A real Ray cluster with one CPU on each node, and ways to look at the processes that work for a run."""

import contextlib
import os
import time

import psutil
from driving import ROOT

from benchmarks.system import workers

KEY = "sk-not-for-workers"
QUICK = workers.KERNEL.format(0)
MARK = "import ctypes\nctypes.CDLL(None).prctl(15, b'marked')\n"  # Names its process.
HANGS = MARK + "import time\ntime.sleep(600)\n"


class Nodes:
    def __init__(self, unreadable):
        """Each is started as carelessly as can be, with the key. None can see into the folder."""
        cover = ["sh", "-c", 'mount -t tmpfs none "$0" && "$@"', str(unreadable)]
        path = os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])
        # The head notices a lost node in a second or two, not in Ray's usual twenty.
        checks = {"initial_delay_ms": 0, "period_ms": 300, "failure_threshold": 3}
        variables = [f"RAY_health_check_{name}={value}" for name, value in checks.items()]
        self._wrapper = [*cover, "env", f"OPENAI_API_KEY={KEY}", f"PYTHONPATH={path}", *variables]
        self.head = workers.start_node("--num-cpus=1", head=True, wrapper=["unshare", "-m", *self._wrapper])
        self.join()

    def join(self):
        """It claims a card that it does not have. All its processes die with the first."""
        options = "--num-cpus=1", "--num-gpus=1", '--resources={"accelerator_type:L40S": 1}'
        apart = ["unshare", "-pf", "--mount-proc", "--kill-child"]
        self.second = workers.start_node(*options, wrapper=[*apart, *self._wrapper])


def processes(word, under=None):
    """The living ones with this in their name or command."""
    found = []
    for process in psutil.Process(under).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and word in " ".join(
                [process.name(), *process.cmdline()]
            ):
                found.append(process)
    return found


def judges(under=None):
    return processes("evolve.evaluator.judge", under)


def marked(under=None):
    return [process for process in judges(under) if name_of(process) == "marked"]


def name_of(process):
    with contextlib.suppress(psutil.Error):
        return process.name()


def kill_its_judge(kernel):
    """No kernel can do this from its sandbox, so the test does it for one."""
    [*_, judge] = (parent for parent in kernel.parents() if "evolve.evaluator.judge" in parent.cmdline())
    judge.kill()
    until(lambda: not kernel.is_running() or kernel.status() == psutil.STATUS_ZOMBIE)
    return judge


def until(found, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := found()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value
