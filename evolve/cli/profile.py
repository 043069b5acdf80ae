"""`profile`."""

import contextlib
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..evaluator.protocol import Json, UsageError
from ..support.files import user_path
from ..support.text import microseconds
from . import layout, terminal
from .options import AsJson

STEP = Argument(metavar="FILE.py:NAME", help="A function without arguments that does one step of your work.")
OUTPUT = Option(
    "-o",
    "--output",
    metavar="DIR",
    parser=user_path,
    help="Write a task for each layer that is worth a search.",
)
INCLUDE = Option(
    "--include",
    metavar="MODULE:NAME",
    help="Also take this function, or this parent module. Can be repeated.",
)
LEAST_SHOWN = 0.005  # Of the step.


def profile(
    step: Annotated[str, STEP],
    output: Annotated[Path | None, OUTPUT] = None,
    include: Annotated[list[str] | None, INCLUDE] = None,
    as_json: AsJson = False,
) -> None:
    """Show where a step of your model spends its time, and write tasks for the layers that could gain.

    Example: evolve profile train.py:step -o tasks
    """
    from ..capture import folder, process

    step = step.strip()
    if not all(step.rpartition(":")):
        raise UsageError(
            f"{step!r} names no function. Give FILE.py:NAME or MODULE:NAME, as in train.py:step."
        )
    with folder.replacing_tasks(output) if output else contextlib.nullcontext() as draft:
        arguments = {"include": include or [], "output": draft and str(draft)}
        found = process.run("profiling:run", step, Path.cwd(), **arguments)
    if as_json:
        terminal.say_json(found)
        return
    terminal.say(f"{step} takes {microseconds(found['step_us'])} on the {found['device']}.\n")
    terminal.say(layout.table(_rows(found), right=range(1, 7), cut=False))
    for paragraph in (*_remarks(found), _next(found, output)):
        terminal.say(f"\n{paragraph}")


def _rows(found: Json) -> list[list[str]]:
    rows = [["Layer", "Calls", "Forward", "Backward", "Share", "Floor", "Could gain", "Task"]]
    shown = [layer for layer in found["layers"] if layer["share"] >= LEAST_SHOWN or layer["tasks"]]
    for layer in shown:
        left_out = layer["left_out"] and f"Left out{' in part' * bool(layer['tasks'])}. {layer['left_out']}"
        rows.append(
            [
                layer["name"],
                f"{layer['calls']:,}",
                *(f"{layer[key] / found['step_us']:.1%}" for key in ("forward_us", "backward_us")),
                f"{layer['share']:.1%}",
                "-" if layer["times_the_floor"] is None else f"{layer['times_the_floor']:,.1f}x",
                "-" if layer["gain"] is None else f"{layer['gain']:.1%}",
                ". ".join(filter(None, [", ".join(layer["tasks"]), left_out])),
            ]
        )
    small = [layer for layer in found["layers"] if layer not in shown]
    rest = {
        f"{len(small)} more": sum(layer["share"] for layer in small) if small else None,
        "Outside any layer": max(0.0, 1 - sum(layer["share"] for layer in found["layers"])),
    }
    return rows + [[name, "", "", "", f"{s:.1%}", "", "", ""] for name, s in rest.items() if s is not None]


def _remarks(found: Json) -> list[str]:
    remarks = ["Floor is a layer's time over the estimated least. A share leaves out the layers inside it."]
    if found["cpu_bound"]:
        where = "layers and operators take" if found["gpu"] == "cpu" else "the GPU is busy for"
        remarks.append(
            f"The step is bound by the CPU: {where} only {found['busy']:.0%} of it. "
            "No kernel will help with the rest, which is Python, launches, or waiting for data."
        )
    if found["compiled"]:
        remarks.append(
            "torch.compile was turned off here, so that layers show. The export times it turned on."
        )
    return remarks


def _next(found: Json, output: Path | None) -> str:
    count = sum(len(layer["tasks"]) for layer in found["layers"])
    tasks = f"{count} task{'s' * (count != 1)}"
    if not count:
        return (
            "No layer is worth a search by itself. --include MODULE:NAME takes a parent module or a function."
        )
    if output is None:
        return f"Add `-o tasks` to write the {tasks}."
    run = f"evolve run --task {shlex.quote(str(output))} --gpu {found['gpu']} --runs-dir runs/model"
    return f"Wrote {tasks} in {output}. Search with:\n  {run}"
