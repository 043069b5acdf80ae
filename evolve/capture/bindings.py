"""Puts one function in the place of another. A patch holds a copy of this file."""

import sys
import types
from typing import Any


def rebind(old: Any, new: Any) -> int:
    """In each module's names, and in its registries such as `LOSSES = {"mse": mse}`. Returns how often."""
    tables: dict[int, dict[Any, Any]] = {}
    for module in list(sys.modules.values()):
        # A kernel, whose file is named "<...>", may call the original, and must keep it.
        if isinstance(module, types.ModuleType) and not str(vars(module).get("__file__")).startswith("<"):
            names = vars(module)
            tables |= {id(each): each for each in (names, *names.values()) if type(each) is dict}
    places = [(table, key) for table in tables.values() for key, held in list(table.items()) if held is old]
    for table, key in places:
        table[key] = new
    return len(places)
