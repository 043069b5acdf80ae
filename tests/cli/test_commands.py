"""Bad input to any command: status 2, the cause and the remedy in a line or two, and nothing left behind."""

import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from driving import ROOT, saved, start
from endpoint import Endpoint, Raw
from in_process import evolve

OFF = {"EVOLVE_SANDBOX_OFF": "landlock"}
RUN = "run --task vectorsum --gpu cpu "
BAD = {
    "run": "Give --task",
    "run --task vectorsun": "Did you mean vectorsum",
    "run --task vectorsum --gpu b999": "There is no 'b999' here: found",
    RUN + "--seed-file nowhere.py": "nowhere.py: No such file",
    RUN + "--seed-file empty.py": "empty.py is empty",
    RUN + "--seed-file runs": "Is a directory",
    RUN + "--budget soon": "90s, 10m or 2h",
    RUN + "--iterations -1": "0 or more",
    RUN + "--workers 0": "a number of workers",
    RUN + "--devices 0": "Use --workers",
    RUN + "--devices 0 --ray auto": "Give one of them",
    RUN + "--name taken": "Choose another --name",
    RUN + "--name ../outside": "cannot name a run",
    RUN + "--proposers llm": "Set OPENAI_API_KEY",
    RUN + "--proposers genie": "llm, tuner",
    RUN + "--base-url localhost:8000": "such as http://",
    RUN + "--prompts nowhere": "no .j2 template",
    RUN + "--config nowhere.toml": "No such file",
    RUN + "--runs-dir empty.py": "Use --runs-dir",
    "resume --runs-dir nowhere": "Start one with `evolve run`",
    "resume runs": "is not a run",
    "resume taken": "is not a run",
    "resume garbage": "not a database",
    "ask foreign": "not evolve's",
    "export garbag": "There is no run 'garbag'",
    "check nowhere.py --task vectorsum": "No such file",
    "check empty.py --task sum": "Did you mean vectorsum",
    "doctor --gpu b999": "There is no 'b999' here",
}


@pytest.mark.parametrize(("command", "words"), BAD.items())
def test_bad_input(command, words):
    for folder in ("runs/taken", "garbage", "foreign"):
        Path(folder).mkdir(parents=True)
    saved("empty.py", "\n")
    saved("garbage/archive.sqlite", "not SQLite " * 100)
    sqlite3.connect("foreign/archive.sqlite").execute("CREATE TABLE other (x)")
    before = set(Path().rglob("*"))
    error = evolve(*command.split(), status=2)
    assert words in error and len(error.splitlines()) <= 2
    assert set(Path().rglob("*")) == before


def test_a_settings_file_makes_a_run_that_keeps_them_and_cannot_change_what_it_ranks_by():
    saved("c.toml", 'task = "vectorsum"\ngpu = "b999"\nname = "from-file"\nhint = "From the file."\n')
    evolve("run", "--config", "c.toml", "--name", "from-flag", "--queue-only")
    assert "From the file." in evolve("ask", "from-flag")
    saved("c.toml", "allow_input_writes = true\n")
    assert "cannot change" in evolve("propose", "--config", "c.toml", status=2)


def test_doctor_tries_the_judge_and_each_model():
    def answer(_):
        return "Yes." if len(endpoint.requests) == 1 else Raw(404, {"error": {"message": "model not found"}})

    with Endpoint(answer) as endpoint:
        process = start(
            "doctor", "--gpu", "cpu", "--base-url", endpoint.url, "--model", "a", "--model", "b", **OFF
        )
        output = process.communicate()[0]
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert process.returncode == 2 and "ok model a answers" in lines and lines[-1].startswith("FAIL model")
    assert any(line.startswith("ok PyTorch kernels a seed runs") for line in lines)
    assert any(line.startswith("note sandbox") and "Landlock" in line for line in lines)


def test_ctrl_c_ends_a_command_even_if_it_was_ignored_at_the_start_and_a_library_swallows_it():
    code = """
import contextlib, os, signal, time
from evolve import cli

@cli.app.command()
def stubborn():
    with contextlib.suppress(KeyboardInterrupt):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(10)
    time.sleep(10)

signal.signal(signal.SIGINT, signal.SIG_IGN)
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", code, "stubborn"], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
