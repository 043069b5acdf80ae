"""Runs `evolve resume` once for each line of its input, and has SIGKILL end it at the moment that it names.

Each life is a fork, which saves the imports. Beside the run it keeps a journal of what it has seen.
"""

import contextlib
import ctypes
import itertools
import json
import os
import signal
import sqlite3
import sys
import threading
from multiprocessing.connection import Client

import openai.resources.chat  # noqa: F401
import optuna  # noqa: F401

from evolve import cli
from evolve.executors import local as executors
from evolve.programs import program
from evolve.proposers.llm import proposer as llm
from evolve.proposers.tuner import sampling
from evolve.search import archive
from evolve.support.threads import spawn

ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


class Life:
    def __init__(self, event, nth, delay, own_judge, options):
        self.event, self.nth, self.delay, self.own_judge, self.options = event, nth, delay, own_judge, options
        self.journal = os.open("journal", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        self.count = itertools.count(1)

    def see(self, event, *facts):
        if facts:
            os.write(self.journal, (json.dumps([event, *facts]) + "\n").encode())
        if event == self.event and next(self.count) == self.nth:
            death = threading.Timer(self.delay, os.kill, (os.getpid(), signal.SIGKILL))
            (death.start if self.delay else death.run)()

    def before(self, event, function):
        def watched(*arguments):
            self.see(event)
            return function(*arguments)

        return watched

    def live(self):
        connect, local = sqlite3.connect, executors.Local if self.own_judge else Borrowed
        sqlite3.connect = lambda *given, **more: self.traced(connect(*given, **more))
        executors.Local = lambda *given: self.witnessed(local(*given))
        llm.spawn = lambda work: spawn(lambda: self.request(work))
        sampling.Family.ask = self.before("tuning", sampling.Family.ask)
        archive.write_whole = self.before("best.py", archive.write_whole)
        sys.argv[1:] = ["resume", *self.options]
        self.see("launch")
        cli.main()

    def traced(self, connection):
        events = {"INSERT": "write", "UPDATE": "write", "COMMIT": "commit"}
        connection.set_trace_callback(lambda statement: self.see(events.get(statement[:6])))
        return connection

    def request(self, work):
        self.see("request", None)
        reply = work()
        self.see("reply", reply.text)
        return reply

    def witnessed(self, executor):
        submit = executor.submit

        def evaluate(job):
            self.see(job.mode)
            result = submit(job).result()
            self.see("result", program.digest(job.source), job.mode, result.seconds)
            return result

        executor.submit = lambda job: spawn(lambda: evaluate(job))
        return executor


class Borrowed:
    """The test's own judge, which is warm."""

    def __init__(self, *_):
        self.machine, self.brief, self.capacity = self.submit(None).result()

    def submit(self, job):
        connection = Client("judge")
        connection.send(job)
        return spawn(connection.recv)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    abandon = __exit__


def main():
    """Answers with the status of each process that ended, once not one is left."""
    ctypes.CDLL(None).prctl(ADOPT_ORPHANS, 1)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
            Life(*json.loads(line)).live()
            return
        statuses = [os.waitpid(child, 0)[1]]
        signal.alarm(30)  # Ends this process, and so the test, if an orphan stays.
        with contextlib.suppress(ChildProcessError):
            while True:
                statuses.append(os.wait()[1])
        signal.alarm(0)
        print(json.dumps(statuses), flush=True)


if __name__ == "__main__":
    main()
