"""A solution file as a program, which is one Python file that defines `run`; and the way back."""

import ast
import re
from pathlib import Path, PurePosixPath
from typing import Annotated

from msgspec import Meta, Struct, ValidationError, convert, field, to_builtins

from ...protocol import Json
from .. import sources
from . import documents, programs
from .definition import Definition, Text
from .documents import fault

ENTRY_POINT = re.compile(r"([^:]+)::([^\W\d]\w*)")
RUN = """

def run({parameters}):
    return _entry({parameters})
"""
# A solution of several files, or in C++. A model edits the files in place, and an export takes them out.
PACKED = '''\
"""A solution's files. Change only FILES and SPEC, so that it can be exported as those files."""

import hashlib, importlib, os, pathlib, sys

SPEC = {spec!r}
FILES = {{
{files}}}


def _build():
    name = "solution_" + hashlib.sha256(repr((SPEC, FILES)).encode()).hexdigest()[:16]
    cache = os.getenv("TORCH_EXTENSIONS_DIR") or pathlib.Path.home() / ".cache" / "torch_extensions"
    folder = pathlib.Path(cache, name)
    for path, text in FILES.items():
        if not (folder / path).exists():  # A file with a new date would be compiled again.
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (draft := folder / f".{{os.getpid()}}").write_text(text, encoding="utf-8")
            draft.replace(folder / path)
    file, function = SPEC["entry_point"].split("::")
{load}    return getattr(module, function)


_entry = _build()
'''
IMPORT = """\
    sys.path[:0] = [str(folder), str(cache)]  # Its imports of its own files may be absolute or relative.
    module = importlib.import_module(".".join([name, *pathlib.PurePath(file).with_suffix("").parts]))
"""
COMPILE = """\
    from torch.utils import cpp_extension

    options, cutlass = SPEC["compile_options"] or {}, os.getenv("CUTLASS_DIR", "/usr/local/cutlass")
    module = cpp_extension.load(
        "benchmark_kernel",
        [str(folder / path) for path in FILES if path.endswith((".cu", ".cpp", ".cc", ".cxx", ".c"))],
        extra_cflags=options.get("cflags"),
        extra_cuda_cflags=options.get("cuda_cflags"),
        extra_ldflags=list(options.get("ld_flags", ())),
        extra_include_paths=[str(folder), f"{cutlass}/include", f"{cutlass}/tools/util/include"],
        build_directory=str(folder),
    )
"""


class CompileOptions(Struct):
    cflags: list[str] = []
    cuda_cflags: list[str] = field(default_factory=lambda: ["-O3", "--use_fast_math"])
    ld_flags: list[str] = field(default_factory=lambda: ["-lcuda"])


class Build(Struct):
    entry_point: str
    language: str | None = None  # FlashInfer-Bench's key.
    languages: list[str] = []  # SOL-ExecBench's.
    dependencies: list[str] = []
    destination_passing_style: bool = True
    binding: str | None = None
    compile_options: CompileOptions | None = None


class File(Struct):
    path: Text
    content: str | None = None  # SOL-ExecBench then reads it from beside the solution.


class Solution(Struct):
    definition: Text
    spec: Build
    sources: Annotated[list[File], Meta(min_length=1)]


def as_program(text: str, path: Path, definition: Definition) -> str:
    solution = documents.convert(documents.parse(text, where := str(path)), Solution, where)
    if solution.definition != definition.name:
        cause = f"it solves {solution.definition[:80]}, and the task is {definition.name[:80]}"
        raise fault(where, "definition", cause, "Give the matching --task, or fix that key.")
    build, files = solution.spec, _files(solution, path)
    if not (entry := ENTRY_POINT.fullmatch(build.entry_point)) or entry[1] not in files:
        raise fault(where, "spec.entry_point", "it is not FILE::FUNCTION, with a file from `sources`")
    if not entry[1].endswith(".py"):
        if (binding := build.binding or ("torch" if build.languages else "tvm-ffi")) != "torch":
            cause = f"evolve builds C++ only with the torch binding, and this has {binding[:40]}"
            raise fault(where, "spec.binding", cause, "Give a solution with that binding, or one in Python.")
        build.binding = binding
    elif len(files) == 1 and (alone := _alone(files[entry[1]], entry[2], build, definition)):
        return alone
    return _packed(to_builtins(build), files, definition)


def _files(solution: Solution, path: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    for index, file in enumerate(solution.sources):
        name = PurePosixPath(file.path)
        if name.is_absolute() or ".." in name.parts or not name.parts or not file.path.isprintable():
            raise fault(str(path), f"sources[{index}].path", "it is not a file inside the solution's folder")
        if file.path in files:
            raise fault(str(path), f"sources[{index}].path", f"{file.path[:80]} is listed twice")
        files[file.path] = re.sub(r"\r\n?", "\n", file.content or sources.text(path.parent / name))
    return files


def _alone(source: str, function: str, build: Build, definition: Definition) -> str | None:
    """One Python file stays as it is, so that its knobs can be tuned. None if its `run` is a helper."""
    takes_outputs = programs.takes_outputs(source, len(definition.inputs))
    if function == "run" and takes_outputs == build.destination_passing_style:
        return source
    if function != "run" and not sources.undefined(programs.parsed(source), ("run",)):
        return None
    return f"{source.rstrip()}\n\n\n_entry = {function}\n{_run(definition, build.destination_passing_style)}"


def _run(definition: Definition, takes_outputs: bool) -> str:
    return RUN.format(
        parameters=", ".join([*definition.inputs, *(definition.outputs if takes_outputs else ())])
    )


def _packed(spec: Json, files: dict[str, str], definition: Definition) -> str:
    listed = "".join(f"    {path!r}: {_literal(text)},\n" for path, text in files.items())
    load = IMPORT if spec["entry_point"].partition("::")[0].endswith(".py") else COMPILE
    return PACKED.format(spec=spec, files=listed, load=load) + _run(
        definition, spec["destination_passing_style"]
    )


def _literal(text: str) -> str:
    """With its lines as they are, so that an edit can match them."""
    is_plain = text.replace("\n", "").replace("\t", "").isprintable() and not text.endswith(("\\", "'"))
    return f"r'''{text}'''" if is_plain and "'''" not in text else repr(text)


def unpacked(source: str, definition: Definition) -> tuple[Json, dict[str, str]] | None:
    """The spec and the files of a packed solution, if the program does nothing but build those."""
    module = programs.parsed(source)
    values = {
        ast.unparse(node.targets[0]): node.value for node in module.body if isinstance(node, ast.Assign)
    }
    try:
        spec = to_builtins(convert(ast.literal_eval(values["SPEC"]), Build))
        files = convert(ast.literal_eval(values["FILES"]), dict[str, str])
        expected = ast.parse(_packed(spec, files, definition))
    except (LookupError, ValueError, TypeError, SyntaxError, ValidationError):
        return None
    return (spec, files) if ast.dump(module) == ast.dump(expected) else None
