"""A solution file. It has the keys of SOL-ExecBench and FlashInfer-Bench, and each ignores the other's."""

import ast
import json
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from ..evaluator import formats
from ..evaluator.formats.sol_execbench import programs, solutions
from ..evaluator.formats.sol_execbench.definition import Definition
from ..evaluator.formats.sol_execbench.spec import Spec
from ..evaluator.formats.sol_execbench.workloads import SOL
from ..evaluator.inlining import Import, imported
from ..evaluator.protocol import Json, UsageError
from ..search.archive import Archive
from ..storage.records import Candidate
from ..support.text import against_baseline, microseconds
from .launcher import inline
from .output import Output

FILE = "kernel.py"
BUILDS_EXTENSION = re.compile(r"\bload_inline\(|cpp_extension(?:\.load\(| import [^\n]*\bload\b)")
UNANNOTATE = (
    '\n\nrun.__annotations__.pop("return", None)  # FlashInfer-Bench takes few annotations for a tuple.\n'
)
# SOL-ExecBench's name for a language, by the module that shows it.
LANGUAGES = {"triton": "triton", "cutlass": "cute_dsl", "cuda.tile": "cutile", "cudnn": "cudnn_frontend"}


def render(archive: Archive, candidate: Candidate, path: Path) -> Output:
    brief = archive.brief
    if formats.get(brief.format).default_export(brief) != "solution":
        raise UsageError(f"{brief.name} has no definition for a solution file to name. Leave --as out.")
    spec, machine, result = Spec.of(archive.problem), archive.timed_on(candidate), archive.reported(candidate)
    assert machine
    source, definition = archive.source(candidate), spec.definition
    build, files = solutions.unpacked(source, definition) or _as_one_file(source, definition)
    document = {
        "name": f"{brief.name}_evolve_{candidate.id}",
        "definition": definition.name,
        "author": "evolve",
        "description": f"{microseconds(result.time_us)} on the {machine.name}, as {brief.ranked}: "
        f"{against_baseline(result, brief.baseline_name)}.",
        "spec": build
        | _languages(build, files)
        | {"target_hardware": ["B200"] * (machine.gpu == "b200") + ["LOCAL"]},
        "sources": [{"path": name, "content": text} for name, text in files.items()],
    }
    if spec.project == SOL:
        use = f"Evaluate it with: sol-execbench PROBLEM --solution {shlex.quote(str(path))}"
    else:
        use = "Put it in TRACE_SET/solutions, and evaluate it with: flashinfer-bench run --local TRACE_SET"
    notes = [use, *(f"Warning: {each}." for each in _warnings(machine.gpu, spec, files))]
    return Output(json.dumps(document, indent=2) + "\n", notes)


def _as_one_file(source: str, definition: Definition) -> tuple[Json, dict[str, str]]:
    takes_outputs, run = programs.takes_outputs(source, len(definition.inputs)), programs.entry(source)
    text = inline(source, current_stream=True)
    if run and run.returns and len(definition.outputs) > 1 and not takes_outputs and UNANNOTATE not in text:
        text += UNANNOTATE
    packages = {module.partition(".")[0] for module in _modules(text)} - sys.stdlib_module_names
    build = {
        "entry_point": f"{FILE}::run",
        "dependencies": sorted(packages),
        "destination_passing_style": takes_outputs,
    }
    return build, {FILE: text}


def _languages(build: Json, files: dict[str, str]) -> Json:
    if not build["entry_point"].partition("::")[0].endswith(".py"):
        language = "cuda" if any(name.endswith(".cu") for name in files) else "cpp"
        return {"language": language, "languages": build["languages"] or ["cuda_cpp"]}
    modules = {module for name, text in files.items() if name.endswith(".py") for module in _modules(text)}
    modules |= {module.partition(".")[0] for module in modules}
    return {
        "language": next((name for name in ("tilelang", "triton") if name in modules), "python"),
        "languages": [name for module, name in LANGUAGES.items() if module in modules] or ["pytorch"],
    }


def _modules(source: str) -> Iterator[str]:
    for node in ast.walk(programs.parsed(source)):
        yield from imported(node) if isinstance(node, Import) else ()


def _warnings(gpu: str, spec: Spec, files: dict[str, str]) -> Iterator[str]:
    if spec.project == SOL and any(
        name.endswith(".py") and BUILDS_EXTENSION.search(files[name]) for name in files
    ):
        yield "SOL-ExecBench refuses Python that builds a torch extension. Export another with --id"
    if gpu == "cpu":
        yield f"this is a CPU kernel, and {spec.project} times solutions on a GPU"
