"""A program that was written against release e39f8ed keeps working.

`fixtures/release/` was taken from that release, so never edit it to make a test pass. `interface.json` has
its flags, options, signatures, template variables, and the shape of each JSON document. `prompts/` has its
templates. Its run folders are tested in `storage/test_released_runs.py`.
"""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import synthetic
import typer.main
from driving import ROOT, SUM, fenced, saved
from in_process import evolve

from evolve import Run, UsageError, cli
from evolve.evaluator.protocol import Result
from evolve.search.archive import Archive
from evolve.settings import Settings
from evolve.storage.store import Store

TEMPLATES = ROOT / "tests/fixtures/release/prompts"
RELEASE = json.loads(TEMPLATES.with_name("interface.json").read_text())
KERNELBENCH = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * 3

def get_inputs():
    return [torch.rand(8)]

def get_init_inputs():
    return []
"""
TYPES = {"string": str, "number": int | float, "bool": bool}


def differences(shape, value, path=""):
    """Where a document lacks a field of the release's, or has another type. Null fits any type."""
    if shape is None or value is None:
        return
    if not isinstance(value, TYPES[shape] if isinstance(shape, str) else type(shape)):
        yield f"{path} has another type"
    elif isinstance(shape, dict):
        for key, inner in shape.items():
            yield from differences(inner, value[key], f"{path}.{key}") if key in value else [f"{path}.{key}"]
    elif isinstance(shape, list) and shape:
        if not value:
            yield f"{path} is empty"
        for item in value:
            yield from differences(shape[0], item, f"{path}[]")


def test_a_lost_or_retyped_field_is_found():
    shape, value = {"a": [{"b": "number", "c": None}], "d": ["bool"]}, {"a": [{"b": "1", "new": 2}], "d": []}
    assert list(differences(shape, value)) == [".a[].b has another type", ".a[].c", ".d is empty"]


@pytest.mark.parametrize("name", RELEASE["flags"])
def test_each_command_has_its_flags(name):
    parameters = typer.main.get_command(cli.app).commands[name].params
    assert set(RELEASE["flags"][name]) <= {flag for p in parameters for flag in (*p.opts, *p.secondary_opts)}


def test_each_option_has_its_name():
    assert set(RELEASE["options"]) <= Settings().to_json().keys()


@pytest.mark.parametrize("name", RELEASE["signatures"])
def test_each_documented_call_takes_its_arguments_in_order(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    now = [str(p.replace(annotation=p.empty)) for p in parameters if p.name not in ("self", "_watch")]
    then = RELEASE["signatures"][name]
    named = [each for each in then if each != "**options"]
    assert now[: len(named)] == named and set(then) <= set(now)
    assert all("=" in added or "*" in added for added in now[len(named) :])


def test_the_json_documents_of_a_run_have_their_fields(tmp_path):
    _, named = synthetic.small(tmp_path / "runs/small")
    commands = {
        "show": ["show"],
        "show --id": ["show", "--id", named["best"].id],
        "list": ["list"],
        "tasks": ["tasks"],
        "ask": ["ask"],
    }
    documents = {name: json.loads(evolve(*command, "--json")) for name, command in commands.items()}
    reply = ["--ticket", documents["ask"]["ticket"], "--reply", saved("reply.md", fenced(SUM))]
    documents["tell"] = json.loads(evolve("tell", *reply, "--queue-only", "--json"))
    documents["show --id"]["evaluations"].pop()  # The sanitizer's, which times no cases.
    assert documents["show"]["best"]["id"] == named["best"].id
    assert not [
        lost for name in documents for lost in differences(RELEASE["json"][name], documents[name], name)
    ]


def test_check_has_its_fields(warm):
    files = [saved("ours.py", SUM), "--against", saved("theirs.py", SUM)]
    document = json.loads(evolve("check", *files, "--task", "vectorsum", "--gpu", "cpu", "--json"))
    assert document["time_us"] and document["comparison"]
    assert not list(differences(RELEASE["json"]["check"], document))


def test_the_documented_python_works(warm):
    made = Run.create(task="vectorsum", gpu="cpu", seed_file=saved("seed.py", SUM))
    assert isinstance(made.search(iterations=0), str)
    ticket = made.ask()
    candidate = made.tell(ticket.id, fenced(f"N = 1  # knob: 1, 2\n{SUM}", "An idea."), evaluate=False)
    assert SUM in ticket.prompt and SUM in made.source(candidate.id)
    assert (candidate.parent, candidate.origin, candidate.status) == (made.best.id, "agent", "queued")
    assert (candidate.note, candidate.knobs, candidate.reason) == ("An idea.", {"N": 1}, None)
    assert made.best.time_us > 0 and made.best.error_us >= 0
    assert [each.id for each in Run(made.folder).candidates] == [made.best.id, candidate.id]
    exported = made.export("submission.py")
    assert (exported.candidate.id, exported.command) == (made.best.id, None)
    assert Path("submission.py").read_text() == SUM
    with pytest.raises(UsageError):
        made.tell(ticket.id, "The ticket is used.")


def test_each_template_variable_is_defined(tmp_path):
    synthetic.small(tmp_path / "runs/small")
    names = [
        "gpu",
        "others",
        "failure",
        "failed_reply",
        "compiled",
        "operator",
        "number",
        "best_us",
        "hint",
        "lean",
    ]
    names += [f"{name}.{field}" for name, fields in RELEASE["template_variables"].items() for field in fields]
    (folder := tmp_path / "prompts").mkdir()
    lines = [f"{{{{ '' if {name} is defined else '{name}' }}}}" for name in names]
    (folder / "prompt.j2").write_text("Undefined: " + "\n".join(lines))
    assert Run().ask(prompts=folder).prompt.split() == ["Undefined:"]


@pytest.fixture
def marked(tmp_path):
    """The release's templates, each of which starts by printing its name."""
    folder = shutil.copytree(TEMPLATES, tmp_path / "prompts")
    for path in folder.iterdir():
        text, mark = path.read_text(), f"<{path.name}>\n"
        macro, _, body = text.partition("\n")
        path.write_text(f"{macro}\n{mark}{body}" if path.name == "program.j2" else mark + text)
    return folder


@pytest.mark.parametrize("main_template", ["the release's", "today's"])
def test_the_releases_templates_render_for_a_built_in_task(tmp_path, marked, main_template):
    archive, named = synthetic.small(tmp_path / "runs/small")
    synthetic.screen(archive, archive.add(SUM, "seed", "torch.py"), 100)
    synthetic.screen(archive, archive.add(f"{SUM}@triton.jit\ndef kernel(): ...\n", "seed", "triton.py"), 100)
    for name in ("best", "lucky", "close"):
        archive.record(named[name], "profile", Result("ok", counters={"sum_tiles: L2 hit rate": "3"}))
    if main_template == "today's":
        (marked / "prompt.j2").unlink()
    first = json.loads(evolve("ask", "--prompts", marked, "--hint", "One launch.", "--json"))
    unmatched = "<<<<<<< SEARCH\nno such line\n=======\n>>>>>>> REPLACE\n"  # This brings a repair.
    (opened := Run()).tell(first["ticket"], unmatched, evaluate=False)
    text, unused = first["prompt"], {path.name for path in marked.iterdir()} - {"inductor.j2"}
    for _ in range(60):
        text += opened.ask().prompt
        if not (unused := {name for name in unused if f"<{name}>" not in text}):
            break
    assert not unused
    for fact in ("132 SMs", "(about 80 µs)", "38 registers", "L2 hit rate: 3", "above the floor", '"stream"'):
        assert fact in text
    assert "One launch." in first["prompt"] and "no such line" in text


def test_the_releases_templates_render_for_a_kernelbench_task(marked):
    evolve(
        "run", "--task", saved("triple.py", KERNELBENCH), "--gpu", "h100", "--queue-only", "--prompts", marked
    )
    assert "Nothing has been measured" in evolve("ask")
    archive = Archive(Store(Run().folder))
    archive.move_to(synthetic.CARD, archive.brief)
    for seed in archive.queue():
        archive.record(seed, "screen", synthetic.timed(90, inductor="def call(args): ..."))
    prompt = evolve("ask")
    for fact in ("<inductor.j2>", "def call(args)", "return x * 3", "and in its constructor"):
        assert fact in prompt


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
def test_files_with_a_byte_order_mark_and_crlf_are_read(tmp_path, encoding):
    def written(name, text):
        (tmp_path / name).write_text("\ufeff" + text, encoding=encoding, newline="\r\n")
        return name

    seed, child = f"# µs\n{SUM}", f"N = 1  # 漢\n{SUM}"
    (tmp_path / "prompts").mkdir()
    written("prompts/prompt.j2", "Größe: {{ hint }}\n{{ parent.source }}")
    settings = written("run.toml", 'task = "vectorsum"\ngpu = "cpu"\nhint = "± 1"\nprompts = "prompts"\n')
    evolve("run", "--config", settings, "--seed-file", written("seed.py", seed), "--queue-only")
    asked = json.loads(evolve("ask", "--json"))
    assert asked["prompt"] == f"Größe: ± 1\n{seed}"
    evolve("tell", "--ticket", asked["ticket"], "--reply", written("reply.md", fenced(child)), "--queue-only")
    assert [Run().source(each.id) for each in Run().candidates] == [seed, child]
