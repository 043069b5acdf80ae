"""Reads untrusted YAML, with limits on its size."""

import re
from pathlib import Path
from typing import Any

import yaml

from ...protocol import UsageError
from .. import sources

MAX_BYTES = 1 << 18
MAX_EXPANDED = 1 << 19  # Values and their characters, with every alias written out.


class Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number. In YAML 1.1 it is a string."""


Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read(path: Path) -> Any:
    text = sources.text(path, MAX_BYTES)
    try:
        loader = Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        if _size(root, {}) > MAX_EXPANDED:
            raise UsageError(f"{path}: its aliases expand to over {MAX_EXPANDED:,} characters. Use fewer.")
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f", line {mark.line + 1}" if mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise UsageError(f"{path}{line}: {cause}. Fix the YAML there.") from None
    except RecursionError:
        raise UsageError(f"{path} nests too deeply, or has an alias inside itself. Flatten it.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # As `!!bool 2` raises.
        raise UsageError(f"{path} is not valid YAML: {str(error).splitlines()[0]}. Fix it.") from None


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    if id(node) not in known:
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
            size = sum(_size(part, known) for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            size = sum(_size(item, known) for item in node.value)
        else:
            size = len(node.value)
        known[id(node)] = 1 + size
    return known[id(node)]


def _refuse_repeats(node: yaml.MappingNode) -> None:
    """PyYAML keeps only the last value of a repeated key, which could silently drop a list of tests."""
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                problem = f"the key `{key.value}` is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
