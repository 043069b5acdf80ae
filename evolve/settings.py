"""A run's settings, by the names of their options. From flags, a TOML file, or an earlier command."""

import difflib
import math
import os
import re
import reprlib
import sys
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode, urlsplit

from .evaluator import tasks
from .evaluator.protocol import Json, UsageError
from .programs import program
from .support.files import user_path

DEFAULT_BUDGET_SECONDS = 300.0
OF_THE_TASK = ("precision", "args", "dim", "backward", "compile")  # They change how the task is read.
FIXED = (
    "task",
    *OF_THE_TASK,
    "seed_file",
    "learn_from",
    "name",
    "allow_input_writes",
    "submission_rules",
    "random_seed",
)
PLACE = ("workers", "devices", "ray")  # Not stored, because a run's folder moves between machines.
UNSTORED = (*PLACE, "model_command")  # A folder from someone else must never run a command by itself.
LIMITS = ("budget", "iterations", "target", "patience")
PER_COMMAND = (*LIMITS, *UNSTORED)
SECRET = ("base_url", "model_command")  # They can hold a key.
ENDPOINT = ("model", "base_url")  # What a model command stands in for.
MOST_WORKERS = 1024
PRECISIONS = {
    **{name: name for name in ("fp32", "tf32", "fp16", "bf16")},
    **{
        "float32": "fp32",
        "f32": "fp32",
        "float16": "fp16",
        "f16": "fp16",
        "half": "fp16",
        "bfloat16": "bf16",
    },
}
UNITS = {
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
}
NEXT_UNIT = {86_400: 3600, 3600: 60, 60: 1}
DEEP_KEY = re.compile(r"(?:\.[^.\n=]{1,12}+){200}")  # tomllib takes quadratic time over a dotted key.


@dataclass(frozen=True)
class Settings:
    task: str | None = None
    precision: str | None = None
    args: str | None = None
    dim: str | None = None
    backward: bool | None = None
    compile: bool | None = None  # False leaves `torch.compile` out, as a seed and as a baseline.
    gpu: str = "auto"
    seed_file: tuple[str, ...] = ()
    learn_from: str | None = None
    name: str | None = None
    allow_input_writes: bool = False
    submission_rules: bool = True
    random_seed: int | None = None

    budget: float | None = None
    iterations: int | None = None
    target: float | None = None
    patience: int | None = None

    workers: int | None = None
    devices: tuple[int, ...] | None = None
    ray: str | None = None

    timeout: float | None = None
    proposers: tuple[str, ...] = ()  # Empty: the tuner, and the LLM if there is a key or an endpoint.
    model: tuple[str, ...] = ()
    base_url: str | None = None
    model_command: str | None = None
    concurrency: int = 8
    temperature: float | None = None
    reasoning_effort: str | None = None
    max_reply_tokens: int | None = None
    max_tokens_total: int = 2_000_000
    max_cost: float | None = None
    price: tuple[float, float] | None = None
    prompts: str | None = None
    hint: str | None = None

    @property
    def seconds(self) -> float:
        """The budget. With --iterations and no --budget, there is no limit on time."""
        return self.budget or (DEFAULT_BUDGET_SECONDS if self.iterations is None else math.inf)

    @property
    def has_limit(self) -> bool:
        return any(getattr(self, name) is not None for name in LIMITS)

    @property
    def task_options(self) -> Json:
        return {name: value for name in OF_THE_TASK if (value := getattr(self, name)) is not None}

    def with_(self, options: Mapping[str, object], where: str | None = None) -> Self:
        """An option that is None was not given. `where` names the file that they are from."""
        changes = {}
        for key, value in options.items():
            name = key.replace("-", "_")
            label = f"{key} in {where}" if where else "--" + name.replace("_", "-")
            if name not in PARSERS:
                nearest = difflib.get_close_matches(name, PARSERS, n=1, cutoff=0)[0]
                remedy = "Set OPENAI_API_KEY instead." if "key" in name else f"Did you mean {nearest}?"
                raise UsageError(f"There is no setting {key!r}{f' (in {where})' if where else ''}. {remedy}")
            if value is not None:
                parse, expected = PARSERS[name]
                try:
                    changes[name] = parse(value)
                except (ValueError, TypeError, OverflowError, KeyError):
                    shown = "that" if name in SECRET else reprlib.repr(value)
                    raise UsageError(f"{label} cannot be {shown}. Give {expected}.") from None
        return replace(self, **changes)

    def to_json(self) -> Json:
        """A URL can hold secrets, so its password goes, and all of its query but Azure's `api-version`."""
        url = urlsplit(self.base_url or "")
        query = urlencode([pair for pair in parse_qsl(url.query) if pair[0] == "api-version"])
        public = url._replace(netloc=url.netloc.rpartition("@")[2], query=query, fragment="").geturl()
        return asdict(self) | {"base_url": public or None, "model_command": None}


def resolve(kept: Json, chosen: Collection[str], options: Mapping[str, object]) -> Settings:
    """Each overrides the last: what the run `kept`, the environment, what was `chosen`, and `options`."""
    kept = {key: value for key, value in kept.items() if key not in PER_COMMAND}
    if "max_reply_tokens" not in chosen:  # Format 1 stored its default, which is too low for reasoning.
        kept.pop("max_reply_tokens", None)
    settings = Settings().with_(kept)
    for key, variable in (("model", "EVOLVE_MODEL"), ("base_url", "OPENAI_BASE_URL")):
        if (value := os.getenv(variable)) and key not in chosen and options.get(key) is None:
            settings = settings.with_({key: value}, variable)
    settings = settings.with_(options)
    if settings.ray and settings.devices:
        raise UsageError("--devices names this machine's GPUs, and --ray a cluster's. Give one of them.")
    if settings.model_command and any(map(options.get, ENDPOINT)):
        raise UsageError("--model-command stands in for --model and --base-url. Give it, or them.")
    return settings


def read_config(path: Path) -> Json:
    """Paths in the file are taken from the file's own folder."""
    text, example = program.read(path, "settings file"), 'A line reads like: budget = "10m"'
    try:
        if DEEP_KEY.search(text):
            raise RecursionError
        options = tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{path} nests too deeply, and settings do not nest. {example}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not TOML: {error}. {example}") from None
    several = options.pop("task") if options.get("task") and isinstance(options["task"], list) else []
    parsed = asdict(Settings().with_(options, str(path)))
    options = {name: parsed[name] for name in (key.replace("-", "_") for key in options)}
    if several or "task" in options:
        options["task"] = [_task_in(path, each) for each in several] or _task_in(path, options["task"])
    if "seed_file" in options:
        options["seed_file"] = [path.parent / file for file in options["seed_file"]]
    for folder in options.keys() & {"prompts", "learn_from"}:
        options[folder] = path.parent / options[folder]
    return options


def _task_in(config: Path, value: object) -> str | Path:
    task = str(Settings().with_({"task": value}, str(config)).task)
    if task in tasks.names() or re.fullmatch(r"[\w.]+(?<!\.py):\w+", task):
        return task
    path = config.parent / user_path(task)
    return path if os.path.exists(path) or not task.isidentifier() else task  # noqa: PTH110 - else a misspelt name


def _number(kind: type, least: float, most: float = sys.float_info.max) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if kind is int and isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+", value):
            value = value.replace(",", "")
        number = float(value)
        if isinstance(value, bool) or not least <= number <= most or kind(number) != number:
            raise ValueError
        return value if type(value) is kind else kind(number)

    return parse


_positive = _number(float, 1e-9)


def _seconds(value: Any) -> float:
    if not isinstance(value, str):
        return float(_positive(value))
    part = r"\s*+([\d.]++)\s*+([a-z]++|$)\s*+"
    if not re.fullmatch(f"(?:{part}){{1,4}}", value.lower()):
        raise ValueError
    total, unit = 0.0, 60
    for number, word in re.findall(part, value.lower()):
        unit = UNITS[word] if word else NEXT_UNIT[unit]  # 1h30 ends in minutes, and 90 is seconds.
        total += float(number) * unit
    return float(_positive(total))


def _text(value: Any) -> str:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError
    return str(value)


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list | tuple) else [value]))


def _path(value: Any) -> str:
    return str(user_path(_text(value)))


def _names(value: Any) -> tuple[str, ...]:
    """From a list, from text with commas, or from both."""
    names = (name.strip() for text in _texts(value) for name in text.split(","))
    return tuple(dict.fromkeys(map(_text, names)))


def _word(value: Any) -> str:
    return _text(value).strip().lower()


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError
    return value


def _url(value: Any) -> str:
    url = urlsplit(_text(value).strip())
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError
    return url.geturl()


def _devices(value: Any) -> tuple[int, ...]:
    words = value if isinstance(value, list | tuple) else str(value).split(",")
    numbers = tuple(map(_number(int, 0), words))
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError
    return numbers


def _address(value: Any) -> str:
    """Allow only what names a running cluster. For `local`, Ray would start a new one."""
    found = re.fullmatch(r"auto|(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", _text(value).strip(), re.ASCII)
    if not found or not 0 < int(found[1] or 1) < 65536:
        raise ValueError
    return found[0]


def _price(value: Any) -> tuple[float, float]:
    reading, writing = map(_number(float, 0), value.split(",") if isinstance(value, str) else value)
    return reading, writing


PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "task": (_text, "one task's name or path. Only `evolve run` takes several"),
    "precision": (lambda value: PRECISIONS[_word(value)], "fp32, tf32, fp16 or bf16"),
    "args": (lambda value: ", ".join(_texts(value)) or None, "the arguments, such as 'bf16[B,1536], 1e-6'"),
    "dim": (lambda value: "; ".join(_texts(value)) or None, "a range as B=1..4096, or sizes as B=16,4096"),
    "backward": (lambda value: _flag(value) or None, "true or false"),
    "compile": (lambda value: None if _flag(value) else False, "true or false"),
    "gpu": (_word, "auto, cpu, or a GPU's name such as h100"),
    "seed_file": (lambda value: tuple(map(_path, _texts(value))), "a path, or a list of paths"),
    "learn_from": (_path, "a folder of runs"),
    "name": (_text, "a name for the run's folder"),
    "allow_input_writes": (_flag, "true or false"),
    "submission_rules": (_flag, "true or false"),
    "random_seed": (_number(int, -math.inf), "a whole number"),
    "budget": (_seconds, "a time such as 90s, 10m or 2h"),
    "iterations": (_number(int, 0), "a whole number, 0 or more"),
    "target": (lambda value: _positive(re.sub("[uµμ]s$", "", str(value))), "a time in µs, such as 75"),
    "patience": (_number(int, 1), "a number of proposals, 1 or more"),
    "workers": (_number(int, 1, MOST_WORKERS), f"a number of workers, from 1 to {MOST_WORKERS}"),
    "devices": (_devices, "the numbers of GPUs, each once, such as 0,1"),
    "ray": (_address, "auto, or the head's HOST:PORT as `ray start` prints it"),
    "timeout": (_seconds, "a number of seconds above 0"),
    "proposers": (lambda value: tuple(sorted(set(map(_word, _names(value))))), "llm, tuner, or llm,tuner"),
    "model": (_names, "a model's name, or several between commas"),
    "base_url": (_url, "a URL such as http://127.0.0.1:8000/v1"),
    "model_command": (_text, "a shell command that reads a prompt and prints a reply"),
    "concurrency": (_number(int, 1), "a number of requests, 1 or more"),
    "temperature": (_number(float, 0), "a number, 0 or more"),
    "reasoning_effort": (_word, "a level that the model knows, such as low, medium or high"),
    "max_reply_tokens": (_number(int, 1), "a number of tokens, 1 or more"),
    "max_tokens_total": (_number(int, 1), "a number of tokens, 1 or more"),
    "max_cost": (lambda value: _positive(str(value).removeprefix("$")), "dollars, above 0"),
    "price": (_price, "dollars for a million input and output tokens, such as 0.25,2"),
    "prompts": (_path, "a folder of templates"),
    "hint": (lambda value: _text(value) if value != "" else "", "some text"),
}
