"""A real run is killed at twenty moments, and resumed each time. `mortal.py` does the killing."""

import contextlib
import itertools
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from multiprocessing.connection import Listener
from pathlib import Path

import pytest
from driving import ROOT, SLOWER_WITH_K, WRONG, fenced, saved
from endpoint import Endpoint

from evolve import Run, UsageError
from evolve.proposers.agent import spending
from evolve.storage.records import Evaluation, Ticket

SEED = SLOWER_WITH_K + "K = 0  # knob: " + ", ".join(map(str, range(200))) + "\n"
MOMENTS = [  # After which event, at the latest which of its kind, at most how many seconds, on its own judge.
    *[("launch", 1, 0.05, False), ("launch", 1, 0.3, False), ("launch", 1, 1.5, True)],
    *[("request", 2, 0.1, False), ("reply", 2, 0, False), ("reply", 3, 0.002, False)],
    *[("reply", 2, 0.1, False), ("tuning", 3, 0.01, False), ("tuning", 4, 0.3, False)],
    *[("screen", 3, 0.2, False), ("screen", 2, 0.2, True), ("result", 3, 0.002, False)],
    *[("result", 3, 0.01, False), ("write", 40, 0, False), ("write", 40, 0, False)],
    *[("commit", 8, 0.002, False), ("commit", 8, 0.004, False), ("commit", 8, 0.006, False)],
]
FIRST_LEADER = [("confirm", 1, 0.2, False), ("best.py", 1, 0.002, False)]


def lives(run, chance):
    """The first leader is confirmed between the two sets, or no later life would get beyond that."""
    for moments, proposals in ((FIRST_LEADER, 0), (chance.sample(MOMENTS, len(MOMENTS)), 9)):
        for event, latest, longest, own_judge in moments:
            nth = chance.randint((latest + 1) // 2, latest)
            yield event, nth, chance.uniform(0, longest), own_judge, ["--iterations", str(proposals)]
        run.search(iterations=0)


@contextlib.contextmanager
def lent(judge):
    def serve(connection):
        with connection, contextlib.suppress(OSError, EOFError):
            job = connection.recv()
            connection.send(
                judge.submit(job).result() if job else (judge.machine, judge.brief, judge.capacity)
            )

    def listen():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept(),), daemon=True).start()

    with Listener("judge") as listener:
        threading.Thread(target=listen, daemon=True).start()
        yield


def model(sent):
    numbers = itertools.count()

    def answer(_):
        time.sleep(random.Random(number := next(numbers)).uniform(0, 0.1))
        source = WRONG if number % 3 else SLOWER_WITH_K + "K = 1\n"
        sent.append(reply := fenced(f"{source}MARK = {number}\n") if number % 7 else f"No program, {number}.")
        return reply

    return Endpoint(answer)


def replies(run):
    """In the archive, and on their way there."""
    kept = {t.id: t.reply for t in run._store.select(Ticket, "WHERE reply IS NOT NULL")}
    waiting = []
    for path in run.folder.glob("reply-*.json"):
        if path.stem.removeprefix("reply-") not in kept and (text := path.read_text()):
            waiting.append(json.loads(text)["text"])
    return list(kept.values()), waiting


def evaluations(run):
    """A job is told from any other by the seconds that it took."""
    digests = {candidate.id: candidate.digest for candidate in run.candidates}
    return [(digests[e.candidate], e.mode, e.result.seconds) for e in run._store.select(Evaluation)]


def test_twenty_kills_lose_only_what_was_in_flight(judge, warm):
    sent, received, safe, unanswered, rescued = [], [], set(), 0, 0
    command = [sys.executable, Path(__file__).with_name("mortal.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as mortal,
        model(sent) as endpoint,
        lent(judge),
    ):
        options = {"seed_file": saved("seed.py", SEED), "base_url": endpoint.url, "concurrency": 2}
        run = Run.create(task="vectorsum", gpu="cpu", random_seed=0, **options)
        for life in lives(run, random.Random(7)):
            safe.update(evaluations(run))
            print(json.dumps(life), file=mortal.stdin, flush=True)
            status, *orphans = json.loads(mortal.stdout.readline())
            assert status == signal.SIGKILL, life
            assert orphans or not (life[3] and life[0] != "launch")
            with contextlib.closing(sqlite3.connect(run.folder / "archive.sqlite")) as db:
                assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
                assert not db.execute("PRAGMA foreign_key_check").fetchall()

            journal = [json.loads(line) for line in Path("journal").read_text().splitlines()]
            finished = [tuple(facts) for event, *facts in journal if event == "result"]
            kept = set(evaluations(run))
            # One result may be on its way from the judge, and one on its way to the disk.
            assert {*safe, *finished[:-2]} <= kept <= {*safe, *finished}, life
            safe |= kept
            received += [facts[0] for event, *facts in journal if event == "reply"]
            unanswered += sum({"request": 1, "reply": -1}.get(event, 0) for event, *_ in journal)
            kept, waiting = replies(run)
            assert set(received) <= {*kept, *waiting}, life
            rescued += len(waiting)

    kept, waiting = replies(run)
    assert rescued and not waiting and len(set(kept)) == len(kept) > 10
    assert set(received) <= set(kept) <= set(sent) and len(sent) - len(kept) <= unanswered
    tickets, spent = run._store.select(Ticket), spending(run._archive)
    assert (spent.replies, spent.tokens) == (
        len(kept),
        sum(t.input_tokens + t.output_tokens for t in tickets),
    )
    assert sum(candidate.origin == "llm" for candidate in run.candidates) == len(kept)
    done = evaluations(run)
    assert safe <= set(done) and len(set(done)) == len(done)
    screenings = Counter(digest for digest, mode, _ in done if mode == "screen")
    assert screenings == Counter(candidate.digest for candidate in run.candidates if candidate.digest)
    tuned = [candidate.knobs["K"] for candidate in run.candidates if candidate.origin == "tuner"]
    assert len(set(tuned)) == len(tuned) == run._store.value("SELECT max(tried) - 1 FROM structures") > 1
    assert (run.folder / "best.py").read_text() == run.source(run.best.id)


@pytest.mark.parametrize("undo", ["DELETE FROM meta", None], ids=["its seeds", "its tables"])
def test_a_run_that_was_killed_before_it_had(undo):
    run = Run.create(task="vectorsum", gpu="cpu")
    run._store.execute(undo) if undo else (run.folder / "archive.sqlite").write_bytes(b"")
    with pytest.raises(UsageError, match="stopped before it began"):
        Run()
