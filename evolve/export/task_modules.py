"""Puts the modules of a GPU MODE problem into a program that imports them, such as its `reference`."""

import ast
from collections.abc import Mapping

from ..evaluator.inlining import Import, imported, replace_imports
from ..evaluator.protocol import Problem
from ..programs.program import digest

LOADER = '''\
def _add_task_module(name, source):
    """Make one of the task's files importable, under a name that no other module has."""
    import linecache, sys, types

    linecache.cache[f"{name}.py"] = (len(source), None, source.splitlines(True), f"{name}.py")
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), vars(module))


'''


def embed(source: str, problem: Problem) -> str:
    """The program with the task's modules that it imports, directly or not."""
    if problem.format != "gpu_mode":
        return source
    modules = {name.removesuffix(".py"): text for name, text in problem.files.items() if name.endswith(".py")}
    suffix = digest(repr(modules))[:8]
    renamed = {name: f"_{name}_{suffix}" for name in modules}
    seen: set[str] = set()
    definitions: list[str] = []  # Each follows those that it imports.

    def rewrite(node: Import) -> str:
        for name in imported(node):
            if name in modules and name not in seen:
                seen.add(name)
                text = replace_imports(modules[name], modules, rewrite)
                lines = "".join(f"    {line!r}\n" for line in text.splitlines(keepends=True) or [""])
                definitions.append(f"_add_task_module(\n    {renamed[name]!r},\n{lines})\n")
        return _renamed(node, renamed)

    return replace_imports(source, modules, rewrite, lambda: LOADER + "".join(definitions) + "\n")


def _renamed(node: Import, names: Mapping[str, str]) -> str:
    if isinstance(node, ast.ImportFrom):
        return ast.unparse(ast.ImportFrom(names[str(node.module)], node.names, 0))
    aliases = [ast.alias(names[a.name], a.asname or a.name) if a.name in names else a for a in node.names]
    return ast.unparse(ast.Import(aliases))
