"""The `evolve` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import signal
import sqlite3
import sys

import typer

from ..evaluator.protocol import UsageError
from ..support.files import explain
from . import (
    agents,
    check,
    doctor,
    export,
    interrupts,
    new_task,
    options,
    profile,
    search,
    show,
    tasks,
    terminal,
)

app = typer.Typer(
    help="Evolve GPU kernels, with speed-ups that hold when someone else measures them.",
    epilog="Example: evolve run --task vectorsum --gpu h100",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
COMMANDS: dict[str, options.Command] = {
    "run": search.run,
    "resume": search.resume,
    "check": check.check,
    "profile": profile.profile,
    "list": show.list_runs,
    "show": show.show,
    "diff": show.diff,
    "report": show.report,
    "export": export.export,
    "ask": agents.ask,
    "tell": agents.tell,
    "propose": agents.propose,
    "tasks": tasks.list_tasks,
    "new-task": new_task.new_task,
    "doctor": doctor.doctor,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    terminal.set_up()
    interrupts.install()
    try:
        execute(sys.argv[1:])
    finally:
        signal.alarm(0)


def execute(arguments: list[str]) -> None:
    try:
        app(arguments, prog_name="evolve")
    except UsageError as error:
        terminal.fail(str(error))
    except sqlite3.DatabaseError as error:
        terminal.fail(f"The run's archive: {explain(error, 'Restore it from a copy.')}")
    except OSError as error:
        terminal.fail(f"{error.filename or 'A file'}: {explain(error, 'Check the path.')}")
