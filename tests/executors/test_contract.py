"""What the loop counts on, of every executor. The judges are real."""

from concurrent.futures import wait

import pytest
from nodes import HANGS, QUICK, judges, kill_its_judge, marked, until

from benchmarks.system import workers
from evolve.evaluator import formats
from evolve.evaluator.protocol import Job

WORKERS = 2  # test_pool.py has the cases of a single worker.


@pytest.fixture(scope="module", params=["local", "ray"])
def executor(request, task):
    problem, others = formats.find(str(task)), set(judges())
    if request.param == "ray":
        request.getfixturevalue("nodes")
    with workers.start(request.param, problem, WORKERS) as executor:
        until(lambda: executor.capacity == WORKERS)
        ours = set(judges()) - others
        yield executor
    assert ours
    until(lambda: not (ours | set(judges()) - others) & set(judges()), seconds=10)


def results(executor, *jobs):
    return [future.result(120) for future in [executor.submit(job) for job in jobs]]


def test_each_job_gets_its_own_verdict_and_every_worker_a_share(executor):
    sources = QUICK, QUICK.replace("data + data", "data"), "def (", "import os\nos.abort()\n"
    found = results(executor, *map(Job, sources))
    assert [result.status for result in found] == ["ok", "wrong", "compile_error", "crashed"]
    assert len({result.machine.uuid for result in found}) == executor.capacity
    assert found[0].baseline_us == found[0].machine.baseline_us and executor.brief.name == "double"


def test_all_but_screenings_run_on_the_primary_gpu(executor):
    found = results(executor, Job("def (", "confirm"), Job("def (", "compare"), Job("def (", "confirm"))
    assert {result.machine.uuid for result in found} == {executor.machine.uuid}


def test_a_dead_workers_job_is_tried_elsewhere_until_it_has_killed_two(executor):
    first_judges, primary, killed = judges(), executor.machine, []
    future = executor.submit(Job(HANGS))
    for _ in range(2):
        kernel = until(marked)[0]
        assert not future.done()
        killed.append(kill_its_judge(kernel))
    assert killed[1] in first_judges  # The second try was on the other worker.
    result = future.result(60)
    assert result.status == "crashed" and "killed 2 workers" in result.reason
    assert not marked() and executor.machine is primary


def test_abandon_stops_the_kernels_and_more_can_be_submitted(executor):
    primary, futures = executor.machine, [executor.submit(Job(HANGS)) for _ in range(3)]
    until(marked)
    executor.abandon()
    assert not wait(futures, 10).not_done and {future.result().status for future in futures} == {
        "infra_error"
    }
    until(lambda: not marked(), seconds=10)
    (result,) = results(executor, Job(QUICK, "compare"))
    assert (result.status, result.machine.uuid) == ("ok", primary.uuid)
