"""`tasks`: the built-in tasks and their seeds."""

from ..evaluator import tasks
from ..evaluator.protocol import Json
from . import layout, terminal
from .options import AsJson


def list_tasks(as_json: AsJson = False) -> None:
    """List the built-in tasks.

    Example: evolve tasks
    """
    found = [_describe(name) for name in tasks.names()]
    if as_json:
        terminal.say_json(found)
        return
    rows = [(t["name"], str(len(t["gpu_seeds"])), str(len(t["cpu_seeds"])), t["summary"]) for t in found]
    terminal.say(layout.table([("task", "GPU seeds", "CPU seeds", "what it is"), *rows], right=(1, 2)))
    terminal.say("\nSearch one with: evolve run --task NAME")


def _describe(name: str) -> Json:
    from ..search.creation import built_in_seeds

    seeds = {f"{kind}_seeds": [path.name for path in built_in_seeds(name, kind)] for kind in ("gpu", "cpu")}
    return {"name": name, "summary": tasks.summary(name), **seeds}
