"""The pool's choices, with scripted workers that take several jobs at once, as GPUs do."""

import threading
import time

import pytest
from nodes import until

from evolve.evaluator.device import CPU, Card
from evolve.evaluator.protocol import Brief, Job, Machine, Problem, Result, UsageError
from evolve.executors import pool
from evolve.executors.pool import Pool
from evolve.executors.worker import DeviceWorker, WorkerInfo


class Scripted:
    """A job's source is "killer", "held" (until `go` is set, or the judge ends) or anything else."""

    def __init__(self, name, capacity=4, delay=0, broken=None):
        self.name, self.capacity, self.delay, self.broken = name, capacity, delay, broken
        self.machine = Machine("h100", "H100", name, {})
        self.seen, self.starts, self.sick = [], 0, False
        self.go, self.ended = threading.Event(), threading.Event()

    def start(self):
        time.sleep(self.delay)
        if self.broken:
            raise UsageError(self.broken)
        self.starts, self.ended = self.starts + 1, threading.Event()
        return WorkerInfo(self.machine, Brief("task", "", "", "", None), self.capacity)

    def alive(self):
        return not self.ended.is_set()

    def evaluate(self, job):
        ended = self.ended
        self.seen.append(job.source)
        if job.source == "killer":
            ended.set()
        while job.source == "held" and not self.go.is_set() and not ended.wait(0.01):
            pass
        if ended.is_set() or self.sick:
            return Result("infra_error", "the card is sick" if self.sick else "the judge died")
        return Result("ok", machine=self.machine)

    def stop(self):
        self.ended.set()

    def fall_off_the_bus(self):
        self.broken = "no such card"
        self.stop()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(pool, "SETTLE_SECONDS", 0.05)


def opened(*workers, primary=None, patience=0):
    pool = Pool(patience)
    for worker in workers:
        pool.add(worker)
    pool.open(primary or workers[0].name)
    until(lambda: pool.capacity == sum(worker.capacity for worker in workers if not worker.broken))
    return pool


def hold(pool, worker, mode="screen"):
    before, future = len(worker.seen), pool.submit(Job("held", mode))
    until(lambda: len(worker.seen) > before)
    return future


def test_jobs_that_shared_a_judge_with_a_killer_are_not_blamed():
    pool = opened(worker := Scripted("a"))
    bystanders, killer = [hold(pool, worker) for _ in range(3)], pool.submit(Job("killer"))
    until(lambda: worker.starts > 1)
    worker.go.set()
    assert killer.result(10).status == "crashed"
    assert [future.result(10).status for future in bystanders] == ["ok"] * 3
    assert worker.seen.count("killer") == 3  # The death in company proved nothing.


def test_a_bystander_whose_next_card_is_lost_is_not_blamed():
    pool = opened(first := Scripted("a"))
    futures = [hold(pool, first), hold(pool, first)]
    first.stop()
    until(lambda: len(first.seen) == 3)
    pool.add(second := Scripted("b"))
    second.go.set()
    first.fall_off_the_bus()
    assert [future.result(10).machine for future in futures] == [second.machine] * 2


def test_the_loss_of_one_node_with_many_workers_counts_once():
    *node, other = workers = [Scripted(name, capacity=1) for name in "abcd"]
    pool = opened(*workers, primary="d")
    future = hold(pool, node[0])
    other.go.set()
    for worker in node:
        worker.fall_off_the_bus()
    assert future.result(10).machine == other.machine
    until(lambda: pool.capacity == 1)


def test_a_judge_that_died_idle_is_no_jobs_fault():
    pool = opened(worker := Scripted("a"))
    worker.stop()
    assert pool.submit(Job("killer")).result(10).status == "crashed" and worker.seen == ["killer"] * 2


def test_home_is_the_card_asked_for_even_if_it_starts_last_and_moves_only_when_lost(caplog):
    first, last = Scripted("a"), Scripted("b", delay=0.2)
    pool = opened(first, last, primary="b")
    last.stop()
    assert pool.submit(Job("any", "confirm")).result(10).machine == pool.machine == last.machine
    future = hold(pool, last, "confirm")
    first.go.set()
    last.fall_off_the_bus()
    assert future.result(10).machine == pool.machine == first.machine
    assert pool.capacity == 4 and "Going on without b: no such card" in caplog.text


def test_a_confirmation_is_not_starved_by_later_screenings():
    pool = opened(worker := Scripted("a", capacity=1))
    futures = [hold(pool, worker), pool.submit(Job("finalist", "confirm")), pool.submit(Job("later"))]
    time.sleep(0.1)
    assert worker.seen == ["held"]
    worker.go.set()
    assert {future.result(10).status for future in futures} == {"ok"}


def test_a_sick_cards_jobs_go_elsewhere_and_it_is_dropped_once_it_cannot_start():
    well, sick = Scripted("a"), Scripted("b")
    pool = opened(well, sick)
    sick.sick, sick.broken = True, "an uncorrectable error"
    assert [pool.submit(Job("any")).result(10).machine for _ in range(4)] == [well.machine] * 4
    until(lambda: pool.capacity == 4)
    assert len(sick.seen) == 3
    well.sick = True
    assert pool.submit(Job("any")).result(10) == Result("infra_error", "the card is sick")


def test_with_no_worker_left_it_says_so_and_waits_for_a_while(caplog):
    pool = opened(first := Scripted("a"), patience=0.5)
    pool.remove(first, "its node was lost")
    future = pool.submit(Job("any", "confirm"))
    assert "No worker is left. Waiting" in caplog.text and not future.done()
    pool.add(second := Scripted("b"))
    assert future.result(10).machine == second.machine
    pool.remove(second, "its node was lost")
    assert "No worker joined" in pool.submit(Job("any")).result(10).reason


def test_a_worker_that_cannot_start_is_a_warning_and_all_of_them_an_error(caplog):
    opened(Scripted("a", broken="no torch"), Scripted("b"))
    assert caplog.messages == ["Going on without a: no torch"]
    with pytest.raises(UsageError, match=r"^no torch$"):
        opened(Scripted("a", broken="no torch"), Scripted("b", broken="no torch"))


def test_a_worker_that_raises_gives_a_result_all_the_same():
    pool = opened(worker := Scripted("a"))
    worker.evaluate = lambda job: 1 / 0
    assert "ZeroDivisionError" in pool.submit(Job("any")).result(10).reason


def test_room_follows_the_cores_and_the_cards_memory(monkeypatch):
    def capacity(card, sharers, jobs=None):
        return DeviceWorker(Problem("any"), card, (), sharers).capacity(Machine("", "", "", {}, jobs=jobs))

    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32))
    card = Card("NVIDIA H100", "GPU-a")
    assert [
        capacity(card, 1),
        capacity(card, 4),
        capacity(card, 32),
        capacity(card, 1, jobs=1),
        capacity(CPU, 1),
    ] == [
        10,
        6,
        2,
        1,
        1,
    ]
