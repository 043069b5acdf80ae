"""What a module holds: its parameters, buffers and other attributes, which a call may change."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ..closeness import difference

BOOKKEEPING = frozenset(vars(torch.nn.Module()))
Value = torch.Tensor | bool | int | float
Table = dict[str, Any]


def tables(model: torch.nn.Module) -> Iterator[tuple[str, Table]]:
    """Each dict that holds the model's values, with the prefix of its names. The user's own objects count."""
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        yield from ((prefix, table) for table in (module._parameters, module._buffers, vars(module)))
        for name, value in vars(module).items():
            is_own = type(value).__module__ == type(model).__module__ or isinstance(value, SimpleNamespace)
            if is_own and hasattr(value, "__dict__"):
                yield f"{prefix}{name}.", vars(value)


def values(model: torch.nn.Module) -> dict[str, Value]:
    """The tensors and numbers, by name. A tensor that is held twice is listed once."""
    found: dict[str, Value] = {}
    seen = set()
    for prefix, table in tables(model):
        for key, held in table.items():
            for index, leaf in enumerate(tree_leaves(held) if key not in BOOKKEEPING else ()):
                if isinstance(leaf, Value) and not (isinstance(leaf, torch.Tensor) and id(leaf) in seen):
                    found[prefix + key + ("" if leaf is held else f"[{index}]")] = leaf
                    seen.add(id(leaf))
    return found


def copies(model: torch.nn.Module) -> dict[str, Value]:
    return {name: _copy(value) for name, value in values(model).items()}


def changed(before: dict[str, Value], after: dict[str, Value]) -> list[str]:
    return [name for name, value in after.items() if name not in before or not _same(before[name], value)]


class Checkpoint:
    """Puts a module back as it was. Its tensors keep their addresses."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._tables = [(table, _entries(table)) for _, table in tables(model)]
        self._tensors = [
            (each, _copy(each)) for each in values(model).values() if isinstance(each, torch.Tensor)
        ]

    def restore(self) -> None:
        for table, saved in self._tables:
            for key in table.keys() - saved.keys() - BOOKKEEPING:
                del table[key]
            table.update(_entries(saved))
        for tensor, content in self._tensors:
            if not _same(tensor, content):
                fits = tensor.shape == content.shape and tensor.device == content.device
                tensor.data = tensor.data.copy_(content) if fits else content.clone()


def _entries(table: Table) -> Table:
    """A copy of the table and of the lists and dicts in it, which shares their tensors."""
    return {key: tree_map(lambda leaf: leaf, held) for key, held in table.items() if key not in BOOKKEEPING}


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _same(a: Value, b: Value) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and not difference(a, b)
    return type(a) is type(b) and bool(a == b)
