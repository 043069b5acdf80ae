"""A call of the user's function: its signature, and each of its values by name."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...protocol import Json, UsageError
from . import embedding, portable
from .arguments import Described


class Signature:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        try:
            self._signature = inspect.signature(function)
        except (ValueError, TypeError):
            raise UsageError(
                f"{name} is built in, and has no signature. Wrap it in a function of your own."
            ) from None
        self.name, self.parameters = name, list(self._signature.parameters.values())

    def __str__(self) -> str:
        bare = [each.replace(annotation=each.empty) for each in self.parameters]
        return f"{self.name}{inspect.Signature(bare)}"

    def to_spec(self) -> Json:
        """Each parameter's name, kind and default as source. A default that is no literal is None there."""
        optional = {each.name: each.default for each in self.parameters if each.default is not each.empty}
        literals = {name: value for name, value in optional.items() if embedding.is_literal(value)}
        sources = {name: embedding.literal(literals.get(name)) for name in optional}
        return {
            "parameters": [[each.name, each.kind.name, sources.get(each.name)] for each in self.parameters],
            "defaults": {name: repr(portable.flatten(value, [])) for name, value in literals.items()},
        }

    def takes(self, args: Sequence[Any], kwargs: Json) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def bind(self, args: Sequence[Any], kwargs: Json, what: str) -> "Call":
        """Every call gives every parameter, in one form, so that a kernel's own defaults never matter."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(
                f"{self} cannot take {what}: {error}. Give one value for each parameter."
            ) from None
        bound.apply_defaults()
        return Call(self, bound.args, dict(sorted(bound.kwargs.items())))

    def label(self, key: int | str) -> str:
        """The expression that reaches an argument, given its position or its keyword."""
        starred = {each.kind: each.name for each in self.parameters}
        if isinstance(key, str):
            is_named = any(each.name == key and each.kind is each.KEYWORD_ONLY for each in self.parameters)
            return key if is_named else f"{starred[inspect.Parameter.VAR_KEYWORD]}[{key!r}]"
        named = [each.name for each in self.parameters if each.kind < each.VAR_POSITIONAL]
        if key < len(named):
            return named[key]
        return f"{starred[inspect.Parameter.VAR_POSITIONAL]}[{key - len(named)}]"


class Call:
    """`tensors` and `scalars` are by the expression that reaches each, in the order of `portable.flatten`."""

    def __init__(self, signature: Signature, args: tuple[Any, ...], kwargs: Json) -> None:
        self.args, self.kwargs, self.tensors, self.scalars = args, kwargs, dict[str, Any](), dict[str, Any]()
        keyed: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for key, value in keyed:
            for label, leaf in _leaves(signature.label(key), value):
                if (kind := portable.flatten(_stand_in(leaf), [])[0]) == "unsupported":
                    raise UsageError(
                        f"The argument {label} is a {type(leaf).__name__}. An argument may be a plain "
                        "tensor, a number, a string, a dtype, None, or a tuple, list or dict of those. Wrap "
                        "the code in a function that takes only such arguments."
                    )
                (self.tensors if kind == "tensor" else self.scalars)[label] = leaf
        self.tree = repr(portable.flatten(_stand_in((args, kwargs)), []))


def _leaves(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is dict and not all(type(key) in portable.SCALARS for key in value):
        raise UsageError(f"The argument {label} has a key that is no string or number. Use such keys.")
    if type(value) in (tuple, list, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{label}[{key!r}]", item)
    else:
        yield label, value


def _stand_in(value: Any) -> Any:
    """The value, with a tensor for each description of one. Dicts keep their order."""
    if type(value) is dict:
        return {key: _stand_in(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_stand_in, value))
    return torch.empty(0) if isinstance(value, Described) else value
