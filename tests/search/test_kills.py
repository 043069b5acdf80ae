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
from driving import ROOT, SLOW, SUM, WRONG, fenced, saved
from endpoint import Endpoint

from evolve import Run, UsageError
from evolve.records import Evaluation, Ticket
from evolve.study import spending

SEED = SLOW + "K = 0  # knob: " + ", ".join(map(str, range(999))) + "\n"
MOMENTS = [  # After which event, at the latest which of its kind, at most how many seconds, on its own judge.
    *[("launch", 1, 0.05, False), ("launch", 1, 1.5, True), ("launch", 1, 3.0, True)],
    *[("request", 2, 0.1, False), ("reply", 2, 0, False), ("reply", 3, 0.002, False)],
    *[("reply", 2, 0.1, False), ("tuning", 3, 0.01, False), ("tuning", 4, 0.3, False)],
    *[("screen", 3, 0.2, False), ("screen", 2, 0.2, True), ("result", 3, 0.002, False)],
    *[("result", 3, 0.01, False), ("write", 40, 0, False), ("write", 40, 0, False)],
    *[("commit", 8, 0.002, False), ("commit", 8, 0.004, False), ("commit", 8, 0.006, False)],
]
LAST_MOMENTS = [("confirm", 1, 0.5, True), ("best.py", 1, 0, False)]


def lives(chance):
    for moments, proposals in ((chance.sample(MOMENTS, len(MOMENTS)), 9), (LAST_MOMENTS, 0)):
        for event, latest, longest, own_judge in moments:
            nth = chance.randint((latest + 1) // 2, latest) + (
                event == "best.py"
            )  # Each start writes it too.
            yield event, nth, chance.uniform(0, longest), own_judge, ["--iterations", str(proposals)]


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
        time.sleep(random.Random(number := next(numbers)).uniform(0, 0.2))
        source = SUM if number % 4 == 2 else WRONG if number % 4 else SLOW
        sent.append(reply := fenced(f"{source}MARK = {number}\n") if number % 7 else f"No program, {number}.")
        return reply

    return Endpoint(answer)


def replies(run):
    """In the archive, and on their way there."""
    kept = {t.id: t.reply for t in run._store.select(Ticket, "WHERE reply IS NOT NULL")}
    files = {path.stem.removeprefix("reply-"): path.read_text() for path in run.folder.glob("reply-*")}
    return list(kept.values()), [
        json.loads(text)["text"] for id, text in files.items() if text and id not in kept
    ]


def evaluations(run):
    digests = {candidate.id: candidate.digest for candidate in run.candidates}
    return [
        [digests[each.candidate], each.mode, each.result.seconds] for each in run._store.select(Evaluation)
    ]


def test_twenty_kills_lose_only_what_was_in_flight(judge, warm):
    sent, received, unanswered, rescued = [], [], 0, 0
    command = [sys.executable, Path(__file__).with_name("mortal.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as mortal,
        model(sent) as endpoint,
        lent(judge),
    ):
        options = {"seed_file": saved("seed.py", SEED), "base_url": endpoint.url, "concurrency": 2}
        (run := Run.create(task="vectorsum", gpu="cpu", random_seed=0, **options)).search(iterations=0)
        for life in lives(random.Random(7)):
            before = evaluations(run)
            print(json.dumps(life), file=mortal.stdin, flush=True)
            status, *orphans = json.loads(mortal.stdout.readline())
            assert status == signal.SIGKILL, life
            assert orphans or not (life[3] and life[0] != "launch")
            with contextlib.closing(sqlite3.connect(run.folder / "archive.sqlite")) as db:
                assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
                assert not db.execute("PRAGMA foreign_key_check").fetchall()

            journal = [json.loads(line) for line in Path("journal").read_text().splitlines()]
            finished = [facts for event, *facts in journal if event == "result"]
            after = evaluations(run)  # One may have been on its way to the disk, and one from the judge.
            assert after == (before + finished)[: max(len(after), len(before), len(before + finished) - 2)], (
                life
            )
            received += [facts[0] for event, *facts in journal if event == "reply"]
            unanswered += sum({"request": 1, "reply": -1}.get(event, 0) for event, *_ in journal)
            kept, waiting = replies(run)
            assert set(received) <= {*kept, *waiting}, life
            rescued += len(waiting)
        run.search(iterations=0)

    kept, waiting = replies(run)
    assert rescued and not waiting and len(set(kept)) == len(kept) > 10
    assert set(received) <= set(kept) <= set(sent) and len(sent) - len(kept) <= unanswered
    tickets, spent = run._store.select(Ticket), spending(run._archive)
    assert (spent.replies, spent.tokens) == (
        len(kept),
        sum(t.input_tokens + t.output_tokens for t in tickets),
    )
    assert sum(candidate.origin == "llm" for candidate in run.candidates) == len(kept)
    screenings = Counter(digest for digest, mode, _ in evaluations(run) if mode == "screen")
    assert screenings == Counter(candidate.digest for candidate in run.candidates if candidate.digest)
    tuned = [candidate.knobs["K"] for candidate in run.candidates if candidate.origin == "tuner"]
    assert len(set(tuned)) == len(tuned) == run._store.value("SELECT max(tried) - 1 FROM structures") > 1
    assert run.best.origin == "llm" and (run.folder / "best.py").read_text() == run.source(run.best.id)


@pytest.mark.parametrize("undo", ["DELETE FROM meta", None], ids=["its seeds", "its tables"])
def test_a_run_that_was_killed_before_it_had(undo):
    run = Run.create(task="vectorsum", gpu="cpu")
    run._store.execute(undo) if undo else (run.folder / "archive.sqlite").write_bytes(b"")
    with pytest.raises(UsageError, match="stopped before it began"):
        Run()
