"""`doctor`: tries each part for real, and says what to do about one that fails."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from typer import Exit

from ..evaluator.protocol import Job, Problem, UsageError
from ..support.text import machine_line, microseconds
from . import options, terminal
from .options import MODELS, RAY, TARGET

if TYPE_CHECKING:
    from ..executors import Executor
    from ..proposers.llm.client import Client
    from ..proposers.llm.command import Command
    from ..settings import Settings

Finding = tuple[str, str, str]  # "ok", "note" or "FAIL"; the part; what was found.
NEEDED = ("torch", "numpy", "openai", "optuna", "jinja2", "kernelguard", "nvidia-ml-py")
MODEL_OPTIONS = ("model", "base_url", "model_command", "reasoning_effort", "config")
REPLY_TOKENS, REPLY_SECONDS = 4096, 300  # Room to reason before a reply of one word.
FOR_GPU = ("triton", "cuda-bindings")
TOOLS = {
    "cc": "Triton's launchers and the C seed",
    "nvcc": "load_inline kernels",
    "ncu": "the counters in prompts",
    "compute-sanitizer": "the winner's memory check",
}


@options.taking({"gpu": TARGET["gpu"]}, RAY, {name: MODELS[name] for name in MODEL_OPTIONS})
def doctor(**given: Any) -> None:
    """Say what is installed, which GPU is here, how strong the sandbox is, and whether the model answers.

    Example: evolve doctor --model gpt-6.1-terra
    """
    from ..evaluator import device
    from ..executors import placing
    from ..settings import resolve

    settings = resolve({}, (), options.gather(given))
    gpu, failed = placing.kind(settings), False
    on_gpu = not settings.ray and device.find(gpu) != device.CPU
    for findings in (_installed(on_gpu), _judge(gpu, settings), _models(settings)):
        for level, part, found in findings:
            terminal.say(f"{level:<5} {part:<18} {' '.join(found.split())}")
            failed |= level == "FAIL"
    raise Exit(2 if failed else 0)


def _installed(on_gpu: bool) -> Iterator[Finding]:
    from importlib import metadata

    from ..evaluator.device import find_tool

    yield "ok", "python", platform.python_version()
    for name in (*NEEDED, *FOR_GPU, "ray"):
        try:
            yield "ok", name, metadata.version(name)
        except metadata.PackageNotFoundError:
            needed = name in NEEDED or (on_gpu and name in FOR_GPU)
            yield "FAIL" if needed else "note", name, f"not installed: pip install {name}"
    for tool, use in TOOLS.items():
        path = find_tool(tool)
        yield ("ok", tool, path) if path else ("note", tool, f"not found; it is needed for {use}")


def _judge(gpu: str, settings: Settings) -> Iterator[Finding]:
    from ..evaluator import device
    from ..executors import open_executor

    if not settings.ray:
        gpus = ", ".join(f"{number}: {each.name}" for number, each in enumerate(device.cards()))
        yield ("ok", "GPU", gpus) if gpus else ("note", "GPU", "no NVIDIA GPU, so kernels run on the CPU")
    try:
        with open_executor(Problem("vectorsum"), gpu, replace(settings, workers=1, budget=1)) as executor:
            yield from _kernels(executor)
    except UsageError as error:
        yield "FAIL", "judge", str(error).removesuffix("\nTry `evolve doctor`.")


def _kernels(executor: Executor) -> Iterator[Finding]:
    from ..programs import features
    from ..search import creation

    machine = executor.machine
    yield "ok", "judge", machine_line(machine, executor.brief)
    yield from (("note", "GPU", warning) for warning in machine.warnings)
    yield from (("note", "sandbox", missing) for missing in machine.missing)
    if not machine.missing:
        yield "ok", "sandbox", "every protection is on: namespaces, Landlock and seccomp"
    sources = [path.read_text() for path in creation.built_in_seeds("vectorsum", machine.gpu)]
    for language, source in {features.language(source): source for source in sources}.items():
        result = executor.submit(Job(source)).result()
        found = result.reason or f"a seed runs, in {microseconds(result.time_us)}"
        yield "ok" if result.status == "ok" else "FAIL", f"{language} kernels", found


def _models(settings: Settings) -> Iterator[Finding]:
    from ..proposers.llm import faults
    from ..proposers.llm import proposer as llm

    if not llm.available(settings):
        yield "note", "model", "no OPENAI_API_KEY and no --base-url, so the tuner would search alone"
        return
    limit = settings.max_reply_tokens or REPLY_TOKENS
    client = llm.connect(replace(settings, max_reply_tokens=limit), REPLY_SECONDS)
    for model in settings.model if settings.model and not settings.model_command else [None]:
        try:
            yield from [_ask(client, model)] if model else _ask_default(client)
        except (UsageError, faults.Down, faults.TooLong, faults.Declined) as error:
            yield "FAIL", "model", str(error)


def _ask_default(client: Client | Command) -> Iterator[Finding]:
    """Tries the default models in the order that a run does."""
    from ..proposers.llm import defaults, faults

    models = defaults.default_models(client)
    for model in models:
        try:
            yield _ask(client, model)
            return
        except faults.ModelRefused as refusal:
            if model == models[-1]:
                raise defaults.none_left(refusal) from None
            yield "note", "model", f"{model} cannot be used: {str(refusal).splitlines()[0]}"


def _ask(client: Client | Command, model: str) -> Finding:
    reply = client.complete(model, "Reply with one word.")
    if reply.text.strip():
        return "ok", "model", f"{model} answers"
    if reply.cut_short:
        tokens = reply.output_tokens
        return "note", "model", f"{model} answers, but was still reasoning after {tokens:,} tokens"
    return "FAIL", "model", f"{model} gave an empty reply. Change {client.option}."
