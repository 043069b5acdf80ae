"""Whole runs on several workers: here, and on a Ray cluster that cannot read the task's folder."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from driving import NO_TIME_TO_COMPILE, ROOT, evolve, saved, shown, start
from nodes import HANGS, KEY, MARK, QUICK, judges, marked, processes, until

from benchmarks.system import workers
from evolve import Run, UsageError
from evolve.evaluator import device
from evolve.executors import actor
from evolve.executors.connection import Connection

ENDLESS = MARK + workers.KERNEL.format(0.05) + "K = 0  # knob: " + ", ".join(map(str, range(999))) + "\n"


def cards_used(run):
    return run._store.value("SELECT count(DISTINCT machine) FROM evaluations WHERE mode = 'screen'")


def left_over():
    """In the namespaces of the cluster, where orphans go to the first process."""
    return processes("ray::Actor", under=1) + judges(under=1)


def test_a_broken_task_is_the_users_error_on_any_number_of_workers(task):
    broken = workers.write_task(Path("broken"))
    saved(broken / "reference.py", workers.REFERENCE + "raise ValueError('a typo')\n")
    with pytest.raises(UsageError, match="a typo"):
        Run.create(task=broken, gpu="cpu", workers=2, seed_file=saved("s.py", QUICK)).search()


def test_workers_that_are_starting_end_with_the_command(task):
    options = "--gpu", "cpu", "--workers", "2", "--seed-file", saved("s.py", QUICK)
    process = start("run", "--task", task, "--name", "short", *options)
    starting = until(lambda: len(found := judges(process.pid)) >= 2 and found)
    process.terminate()
    assert "evolve resume runs/short --workers 2" in process.communicate(timeout=60)[0]
    assert process.returncode == 130 and not any(judge.is_running() for judge in starting)
    assert Run("short")._resolve({}).workers is None


def test_a_run_keeps_its_task_by_any_path_to_it_and_refuses_another(task):
    run = Run.create(task=task, gpu="cpu", queue_only=True, seed_file=saved("s.py", QUICK))
    assert run.ask(task=task / "task.yml").id == "t1" and run._store.get("settings")["task"] == str(task)
    saved(workers.write_task(Path(task.name)) / "reference.py", workers.REFERENCE.replace("2", "3"))
    with pytest.raises(UsageError, match=r"task is .* cannot change"):
        run.ask(task=task.name)


def test_a_driver_needs_none_of_the_tasks_packages():
    task = workers.write_task(Path("far"))
    saved(task / "reference.py", "import absent_package\n" + workers.REFERENCE)
    assert "import absent_package" in Run.create(task=task, gpu="h100", queue_only=True).ask().prompt


def test_without_ray_the_error_says_how_to_get_it():
    code = "import sys; sys.modules['ray'] = None; from evolve.cli import main; main()"
    command = [sys.executable, "-c", code, "run", "--task", "vectorsum", "--ray", "auto", "--runs-dir"]
    done = subprocess.run([*command, Path.cwd()], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install ray" in done.stderr and not any(Path().iterdir())


@pytest.mark.gpu
def test_devices_chooses_the_card():
    seed = saved("s.py", "def custom_kernel(data):\n    return data[0].sum()\n")
    evolve("run", "--task", "vectorsum", "--devices", "0", "--iterations", "0", "--seed-file", seed)
    assert shown()["best"]["status"] == "ok" and Run()._archive.machine.uuid == device.cards()[0].uuid
    assert "There is no device 99" in evolve("resume", "--devices", "99", status=2)


def test_a_run_survives_the_loss_of_a_node_and_uses_one_that_joins(nodes, task, request):
    options = "--gpu", "cpu", "--ray", "auto", "--proposers", "tuner", "--seed-file", saved("s.py", ENDLESS)
    process = start(
        "run", "--task", task, "--name", "long", *options, *NO_TIME_TO_COMPILE, OPENAI_API_KEY=KEY
    )
    request.addfinalizer(process.kill)
    assert any(line.startswith("Best:") for line in process.stdout), process.stderr.read()
    run = Run("long")
    until(lambda: cards_used(run) == 2)

    until(lambda: marked(nodes.second.pid))
    nodes.second.kill()
    assert any("Going on without" in line for line in process.stdout)
    nodes.join()
    assert any(line.startswith("Joined") for line in process.stdout)
    until(lambda: marked(nodes.second.pid))
    until(lambda: not marked(nodes.second.pid))

    process.terminate()
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 130 and "evolve resume runs/long --ray auto" in output
    assert all("network_util" in line for line in errors.splitlines())  # Ray misses the network.
    until(lambda: not left_over(), seconds=10)
    assert {candidate.status for candidate in run.candidates} <= {"ok", "queued"} and run.best
    screened = next(
        c.id for c in run.candidates if c.status == "ok" and not run._archive.latest(c, "confirm")
    )
    assert "Cannot join" in evolve("export", "--id", screened, "--ray", "127.0.0.1:9", status=2)


def test_no_worker_has_the_key_or_the_tasks_folder_and_none_outlives_a_killed_driver(nodes, task, request):
    options = "--gpu", "cpu", "--ray", workers.ADDRESS, "--workers", "1", "--seed-file", saved("s.py", HANGS)
    process = start("run", "--task", task, *options, OPENAI_API_KEY=KEY)
    request.addfinalizer(process.kill)
    until(marked)
    (worker,) = processes("ray::Actor")
    assert KEY in worker.parent().environ().values()
    for each in (worker, *worker.children(recursive=True)):
        assert KEY.encode() not in Path(f"/proc/{each.pid}/environ").read_bytes()
    assert (
        not Path(f"/proc/{worker.pid}/root{task}").exists()
        and Path(f"/proc/{process.pid}/root{task}").exists()
    )
    process.send_signal(signal.SIGKILL)
    until(lambda: not left_over(), seconds=20)


def test_what_a_cluster_cannot_do_is_said_clearly(nodes, task, monkeypatch):
    monkeypatch.setattr("evolve.executors.pool.GRACE_SECONDS", 1)
    options = {"task": task, "seed_file": saved("s.py", QUICK)}
    with pytest.raises(UsageError, match=r"Cannot join the Ray cluster .127\.0\.0\.1:9.: .*`ray start"):
        Run.create(ray="127.0.0.1:9", **options)
    assert not Path("runs").exists()
    with Connection("auto") as connection:
        assert connection.offer("l4") == (0, {})
        run = Run.create(ray="auto", **options)
        assert run._archive.gpu == "l40s"  # The driver has none, and nor has the node that claims one.
        with pytest.raises(UsageError, match=r"^On .*: There is no 'l40s' here"):
            run.search()
        monkeypatch.setattr("evolve.executors.cluster.code_digest", lambda: "newer")
        with pytest.raises(UsageError, match=f"another version of evolve .{actor.code_digest()}, not newer"):
            run.search()
