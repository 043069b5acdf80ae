"""The options that commands share. Values are parsed in `settings.py`, as those of a settings file are."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..support.files import user_path

Command = Callable[..., None]
RunName = Annotated[str | None, Argument(metavar="[RUN]", help="A run's name or path. Left out, the latest.")]
RunsDir = Annotated[
    Path, Option("--runs-dir", metavar="DIR", parser=user_path, help="The folder that holds the runs.")
]
Output = Annotated[
    Path, Option("-o", "--output", metavar="FILE", parser=user_path, help="The file to write.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
RUNS = Path("runs")

# Name: the placeholder, and the help. A placeholder that ends in ... can be repeated, and None is a switch.
Group = dict[str, tuple[str | None, str]]
TARGET: Group = {
    "task": (
        "TASK...",  # Or a second would replace the first, in silence.
        "Your MODULE:NAME, a name from `evolve tasks`, a GPU MODE folder, a KernelBench file, or a "
        "SOL-ExecBench or FlashInfer-Bench definition.",
    ),
    "args": ("ARGS", "The arguments of your function or module, as in 'bf16[B,1536], i64[B]<32000, 1e-6'."),
    "dim": ("SIZES...", "A dimension of --args: a range as B=1..4096, or sizes as B=16,4096."),
    "backward": (None, "Check gradients too, and time the forward and the backward pass together."),
    "no_compile": (None, "Do not time torch.compile, or the baseline with TF32."),
    "gpu": ("GPU", "auto (the default), cpu, or a GPU's name such as h100."),
    "precision": ("NAME", "For a KernelBench file: fp32 (the default), tf32, fp16 or bf16."),
    "allow_input_writes": (None, "Let a kernel that writes into its input rank."),
    "no_submission_rules": (None, "Do not hold programs to the leaderboard's rules."),
}
TIMEOUT: Group = {
    "timeout": ("SECONDS", "For a candidate's import, and for each call. The default follows the task.")
}
FOUNDING: Group = {
    "seed_file": ("FILE...", "Start from this program, not the built-in seeds. Can be repeated."),
    "learn_from": ("DIR", "Draw on the winners and the failures of the related runs in this folder."),
    "name": ("NAME", "The name of the run's folder."),
    "random_seed": ("N", "Seeds the choices of the search."),
}
BUDGET: Group = {
    "budget": ("TIME", "Wall time, such as 90s, 10m or 2h. The default is 5m, unless --iterations is given."),
    "iterations": ("N", "Proposals to make, failures included. 0 evaluates only what is queued."),
    "target": ("US", "Stop once a kernel is confirmed at this many µs or fewer."),
    "patience": ("N", "Stop after so many proposals without a gain."),
    "proposers": ("NAMES", "Such as llm, tuner or llm,tuner. The default is both, or tuner with no model."),
}
RAY: Group = {"ray": ("ADDRESS", "Evaluate on a Ray cluster: auto, or its head's HOST:PORT.")}
PLACE: Group = {
    "workers": ("N", "GPUs to use at once, or CPU workers. The default is 1, or with --ray all there are."),
    "devices": ("NUMBERS", "Use these GPUs, such as 0,1, numbered among those in CUDA_VISIBLE_DEVICES."),
    **RAY,
}
PROMPTS: Group = {
    "hint": ("TEXT", "Your own advice, added to every prompt."),
    "prompts": ("DIR", "A folder of templates that override the built-in ones."),
}
MODELS: Group = {
    "model": ("MODEL...", "The model, or EVOLVE_MODEL. Of several, as a,b, the most useful is asked most."),
    "base_url": ("URL", "An OpenAI-compatible endpoint, or OPENAI_BASE_URL. The key is OPENAI_API_KEY."),
    "model_command": ("CMD", "A shell command in place of the model: the prompt in, and the reply out."),
    "max_tokens_total": ("N", "Stop once the run has used so many tokens. The default is 2,000,000."),
    "max_cost": ("DOLLARS", "Stop once the run has cost so much."),
    "price": ("IN,OUT", "Dollars for a million input and output tokens, where the model's are not known."),
    "concurrency": ("N", "Requests under way at once. The default is 8."),
    "reasoning_effort": ("LEVEL", "Passed to the model: low, medium, high, or another level that it knows."),
    "max_reply_tokens": ("N", "The longest reply, reasoning included. The default leaves room to reason."),
    "temperature": ("T", "The default is the model's own."),
    **PROMPTS,
    "config": ("FILE", "A TOML file of settings, named as the options are. Options win over it."),
}


def taking(*groups: Group) -> Callable[[Command], Command]:
    """Give a command these options too. It gets them in its `**given`."""

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own if p.kind is not p.VAR_KEYWORD]
        shared = [_parameter(name, *option) for group in groups for name, option in group.items()]
        command.__signature__ = inspect.Signature(shared + parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in shared + parameters}
        return command

    return decorate


def _parameter(name: str, placeholder: str | None, text: str) -> inspect.Parameter:
    kind: Any = bool if placeholder is None else list[str] if placeholder.endswith("...") else str
    option = Option("--" + name.replace("_", "-"), metavar=placeholder and placeholder.rstrip("."), help=text)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def gather(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that the user gave, in a file or as options."""
    from ..settings import read_config

    options = {name: value for name, value in given.items() if value not in (None, False, [])}
    if len(options.get("task", ())) == 1:
        (options["task"],) = options["task"]
    for name in ("submission_rules", "compile"):
        if options.pop(f"no_{name}", False):
            options[name] = False
    return (read_config(user_path(options.pop("config"))) if "config" in options else {}) | options
