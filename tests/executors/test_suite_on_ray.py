import json
from pathlib import Path

from driving import NO_TIME_TO_COMPILE, evolve

from benchmarks.system import workers
from evolve import Run


def test_a_suite_runs_its_tasks_side_by_side_on_a_cluster(nodes):
    for name in "ab":
        workers.write_task(Path("tasks") / name)
    options = "--gpu", "cpu", "--ray", "auto", "--no-compile", *NO_TIME_TO_COMPILE
    runs = json.loads(evolve("run", "--task", "tasks", *options, "--json"))
    assert [(run["name"], bool(run["time_us"])) for run in runs] == [("a", True), ("b", True)]
    for name in "ab":
        assert "This run takes 1," in (Run(name).folder / "run.log").read_text()
