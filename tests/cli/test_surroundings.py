"""What happens around a command: a lost terminal, a closed pipe, a full disk, a folder that is moved."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from driving import ROOT, SUM, saved, start
from in_process import evolve

from evolve import Run, UsageError

EVOLVE = f"PYTHONPATH={shlex.quote(str(ROOT))}:$PYTHONPATH {sys.executable} -m evolve"


def shell(script, *prefix):
    return subprocess.run([*prefix, "bash", "-c", script], capture_output=True, text=True, timeout=120)


def shown(*arguments):
    return json.loads(evolve("show", *arguments, "--json"))


def queued():
    return Run.create(task="vectorsum", gpu="cpu", seed_file=saved("s.py", SUM), name="r", queue_only=True)


def test_a_search_outlives_its_terminal():
    queued()
    ours, theirs = pty.openpty()
    process = start("resume", "--iterations", 0, stdout=theirs, TERM="xterm")
    os.close(theirs)
    assert os.read(ours, 4) == b"Run:"
    os.close(ours)
    process.stderr.close()
    process.send_signal(signal.SIGHUP)
    assert process.wait(120) == 0 and shown()["best"]["status"] == "ok"


@pytest.mark.parametrize("command", ["show", "show --json", "show --csv", "ask", "--help"])
def test_a_closed_pipe_ends_a_command_quietly(command):
    queued()
    outlet, inlet = os.pipe()
    os.close(outlet)
    process = start(*command.split(), stdout=inlet)
    os.close(inlet)
    assert (process.communicate()[1], process.returncode) == ("", 0)


def test_lost_progress_lines_end_nothing_but_a_lost_answer_is_an_error():
    for name, redirection in {"closed": ">&-", "full": ">/dev/full"}.items():
        done = shell(f"{EVOLVE} run --task vectorsum --gpu h100 --queue-only --name {name} {redirection}")
        assert (done.returncode, done.stderr) == (0, "") and shown(name)["candidates"]
    done = shell(f"{EVOLVE} show --json >/dev/full")
    assert done.returncode == 2 and "Standard output: No space left on device. Free some" in done.stderr


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    (home / "seed.py").write_text(SUM)
    (home / "c.toml").write_text('task = "vectorsum"\ngpu = "cpu"\nname = "r"')
    (home / "reply.md").write_text(f"```python\n{SUM.replace('sum()', 'sum(0)')}```")
    for command in (
        "run --queue-only --runs-dir=~/runs --config=~/c.toml --seed-file=~/seed.py",
        "ask ~/runs/r",
        "tell --queue-only --runs-dir=~/runs --ticket t1 --reply=~/reply.md",
        "report --runs-dir=~/runs --output=~/report.html",
    ):
        evolve(*command.split())
    assert (home / "report.html").exists() and list(Path().iterdir()) == [Path("home")]


def test_a_full_disk_is_named_and_nothing_is_left_behind():
    Path("disk").mkdir()
    script = f"""
        mount -t tmpfs -o size=16k tmpfs disk && head -c 8192 /dev/zero >disk/other || exit 99
        {EVOLVE} new-task disk/deep/mine
        {EVOLVE} run --task vectorsum --gpu h100 --queue-only --runs-dir disk
        ls disk"""
    done = shell(script, "unshare", "--map-root-user", "--mount")
    if done.returncode:
        pytest.skip("needs a mount namespace")
    errors = done.stderr.splitlines()
    assert len(errors) == 2 and all("Free some space" in line for line in errors) and done.stdout == "other\n"


def test_a_run_that_is_renamed_while_in_use_says_so_and_goes_on_under_its_new_name():
    run = queued()
    ticket = run.ask()
    run.folder.rename("runs/other")
    for step in (run.ask, lambda: run.tell(ticket.id, "Nothing."), run.search):
        with pytest.raises(UsageError, match="was renamed, moved or removed"):
            step()
    assert Run("other").tell(ticket.id, "Nothing.").ticket == ticket.id
