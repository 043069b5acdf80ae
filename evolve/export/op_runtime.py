"""Chooses between a kernel and the original for each call. An export holds a copy of this file."""

import contextlib
import functools
import inspect
import itertools
import linecache
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import ANY

import torch

from ..evaluator.formats.function.portable import (
    UNREAD,
    flatten,
    flatten_result,
    has_hooks,
    methods_digest,
    unflatten,
)
from .op_guards import MOST_KEYS, Guards, Module, Tensors
from .op_library import Ops
from .op_tape import NO_SECOND_DERIVATIVE, aligned


def load(name: str, source: str) -> types.ModuleType:
    """Run source as a module. Triton and tracebacks find its lines in `linecache`."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = f"<{name}>"
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
    exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


class FastOp:
    def __init__(
        self, verified: dict[str, Any], kernel_source: str, original: Callable[..., Any] | None
    ) -> None:
        verified = verified | {"module": _with_wildcards(verified["module"])}
        self.verified, self.kernel_source, self.original = verified, kernel_source, original
        self.guards, self.kernels, self.lock = Guards(verified), dict[torch.device, Any](), threading.Lock()
        self.modules = weakref.WeakValueDictionary[int, torch.nn.Module]()
        self.shortcuts = dict[Any, tuple[Any, bool]]()  # By key: the kernel, and whether autograd records it.
        self.unverified = set[int]()  # Those of the modules whose code differs.
        self.tree, self.positional = verified["tree"], verified["positional"]
        self.defaults = {name: unflatten(tree, iter(())) for name, tree in verified["defaults"].items()}
        self.has_keyword_defaults = bool(self.defaults.keys() - set(self.positional))
        self.dtypes = [getattr(torch, spec[1]) for spec in verified["tensors"]]
        self.harmless_autocast = [getattr(torch, dtype) for dtype in verified["autocast"]]
        self.device_type = "cpu" if verified["device"] == "CPU" else "cuda"
        self._handles, self._numbers = weakref.WeakKeyDictionary[torch.nn.Module, int](), itertools.count(1)
        self.op = Ops(verified, self._run).public

    def call(self, module: Module, handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.attempt(module, handle, args, kwargs)
        return self._original(module)(*args, **kwargs) if result is None else result

    def attempt(self, module: Module, handle: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The kernel's result, or None where the original has to run."""
        is_compiling = torch.compiler.is_compiling()
        key = None if is_compiling else self.guards.key(module, args, kwargs)
        if key and (shortcut := self.shortcuts.get(key)):
            kernel, needs_grad = shortcut
            if kwargs or self.defaults:
                args, kwargs = self._bind(args, kwargs)
            result = kernel(*args, **kwargs) if module is None else kernel(module, *args, **kwargs)
            return _guard_backward(result) if needs_grad else result
        tensors: list[torch.Tensor] = []
        bound, reason = self._gather(module, args, kwargs, tensors)
        if reason or (reason := self._why_not(module, tensors, is_compiling)):
            return None
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if (
            is_compiling
            or torch._C._len_torch_dispatch_stack()
            or (needs_grad and not self._has_gradients(tensors))
        ):
            if needs_grad and self.verified["written"]:  # An op that mutates cannot have a gradient.
                return None
            result = self.op(*tensors) if module is None else self.op(*tensors, handle)
            return unflatten(
                self.verified["result"], iter([result] if self.verified["outputs"] == 1 else result)
            )
        if key and not self.verified["written"]:  # A key does not show whether two tensors share memory.
            if len(self.shortcuts) > MOST_KEYS:
                self.shortcuts.clear()
            self.shortcuts[key] = self.kernels[tensors[0].device], needs_grad
        result = self._kernel(module, tensors[0].device)(*bound[0], **bound[1])
        return _guard_backward(result) if needs_grad else result

    def explain(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        tensors: list[torch.Tensor] = []
        if module is not None and self._handles[module] in self.unverified:
            return "the module's code differs"
        if reason := self._gather(module, args, kwargs, tensors)[1] or self._why_not(module, tensors, False):
            return reason
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        lacks_gradients = needs_grad and self.verified["written"] and not self._has_gradients(tensors)
        return "it writes in place, and the kernel has no gradients" if lacks_gradients else None

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Give every parameter its value, as when the kernel was verified."""
        given = len(args)
        if kwargs or self.has_keyword_defaults:
            defaults = self.defaults.items()
            rest = {name: value for name, value in defaults if name not in self.positional[:given]}
            rest.update(kwargs)
            args = (*args, *[rest.pop(name) for name in self.positional[given:] if name in rest])
            kwargs = {name: rest[name] for name in sorted(rest)}
        elif given < len(self.positional):
            args = (*args, *[self.defaults.get(name, ...) for name in self.positional[given:]])
        return args, kwargs

    def _gather(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> tuple[Any, str | None]:
        """Collect the call's tensors, and check all that `torch.compile` knows as it traces this."""
        args, kwargs = self._bind(args, kwargs)
        if flatten((args, kwargs), tensors) != self.tree:
            return None, "the arguments other than tensors differ, or a tensor is of a subclass"
        if self.guards.edited:
            return None, "the original has been edited"
        is_cast = torch.is_autocast_enabled(self.device_type)
        if is_cast and torch.get_autocast_dtype(self.device_type) not in self.harmless_autocast:
            return None, "autocast is on, and changes what the original computes"
        for path in self.verified["weights"]:
            if flatten(_follow(module, path), tensors)[0] != "tensor":
                return None, f"the module has no plain tensor {'.'.join(path)}"
        return (args, kwargs), None

    def _why_not(self, module: Module, tensors: Tensors, is_compiling: bool) -> str | None:
        """Under `torch.compile`, the op itself checks the rest, on the real tensors of each call."""
        if is_compiling:
            if [tensor.dtype for tensor in tensors] != self.dtypes:
                return "a dtype differs"
            for path, value in self.guards.attributes:  # Read here, so that a change makes it compile again.
                if _follow(module, path) != value:
                    return "an attribute or the training mode differs"
            for path in self.guards.layers:
                if (layer := _follow(module, path)) is None or has_hooks(layer):
                    return "one of its layers is missing, or has hooks"
            names = [] if module is None else [name for name, _ in module.named_parameters()]
            is_known = all(tuple(name.split(".")) in self.verified["weights"] for name in names)
            return None if is_known else "it has other parameters"
        return self.guards.of_values(module, tensors) or self._load(tensors[0].device)

    def _load(self, device: torch.device) -> str | None:
        """A kernel is built at its first call on each device, so that importing this file needs no GPU."""
        if device not in self.kernels:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return "its first call is inside a CUDA graph's capture"
            with (
                self.lock,
                torch.inference_mode(False),
                torch.utils._python_dispatch._disable_current_modes(),
                _recompile_limit_kept(self.kernel_source),
            ):
                try:
                    name = f"{self.verified['op']}_{device.index or 0}"
                    if device not in self.kernels:  # Another thread may have built it.
                        self.kernels[device] = getattr(load(name, self.kernel_source), self.verified["entry"])
                except Exception as error:  # noqa: BLE001 - such as a missing compiler
                    self.kernels[device] = None
                    warnings.warn(
                        f"The kernel for {self.verified['name']} cannot be built, so it is not used: {error}",
                        stacklevel=2,
                    )
        return None if self.kernels[device] else "the kernel cannot be built here"

    def _has_gradients(self, tensors: Tensors) -> bool:
        return all(
            spec[4] or not t.requires_grad for t, spec in zip(tensors, self.verified["tensors"], strict=True)
        )

    def _kernel(self, module: Module, device: torch.device) -> Any:
        kernel = self.kernels[device] if module is None else functools.partial(self.kernels[device], module)
        is_cast = torch.is_autocast_enabled(self.device_type)
        return torch.autocast(self.device_type, enabled=False)(kernel) if is_cast else kernel

    def _original(self, module: Module) -> Any:
        return self.original if module is None else module.forward

    def _run(self, tensors: Tensors, handle: int, use_kernel: bool) -> list[torch.Tensor]:
        """The outputs, from the op's own tensors. Under `torch.compile`, those may be copies."""
        args, kwargs = unflatten(self.tree, rest := iter(tensors))
        module = self.modules.get(handle)
        use_kernel = use_kernel and not self._why_not(module, tensors, False)
        if module is not None:
            module = _holding(module, self.verified["weights"], list(rest))
        function = self._kernel(module, tensors[0].device) if use_kernel else self._original(module)
        flatten_result(function(*args, **kwargs), outputs := list[torch.Tensor]())
        return outputs

    def enrol(self, module: torch.nn.Module) -> int:
        """The number by which the op finds a module. The compiler's cache needs the same in each process."""
        if module not in self._handles:
            self._handles[module] = next(self._numbers)
            self.modules[self._handles[module]] = module
        return self._handles[module]

    def function(self) -> Any:
        """What stands in for the original function."""

        def fast(*args: Any, **kwargs: Any) -> Any:
            return self.call(None, 0, args, kwargs)

        assert self.original
        functools.update_wrapper(fast, self.original, ("__name__", "__qualname__", "__doc__"), ())
        vars(fast).update(self._members(None), __signature__=inspect.signature(self.original))
        return fast

    def wrap(self, module: torch.nn.Module, rewrap: Callable[..., Any]) -> torch.nn.Module:
        """A module of a subclass, which shares all of this one's attributes, parameters and hooks."""
        if not isinstance(module, torch.nn.Module):
            raise TypeError(
                f"{self.verified['name']} takes the Module to wrap, not a {type(module).__name__}."
            )
        handle, original, call = self.enrol(module), type(module).forward, self.call
        if is_other := methods_digest(module) != self.verified["methods"]:
            self.unverified.add(handle)
            if not self.guards.edited:
                warnings.warn(
                    f"The code of {type(module).__name__} is not what was verified, so it runs as it is.",
                    stacklevel=3,
                )
        else:
            self.unverified.discard(handle)

        def forward(wrapper: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            is_copy = not torch.compiler.is_compiling() and vars(wrapper) is not vars(module)
            if is_other or is_copy:
                return original(wrapper, *args, **kwargs)
            return call(module, handle, args, kwargs)

        members: dict[str, Any] = {name: staticmethod(each) for name, each in self._members(module).items()}
        members |= {
            "op_handle": handle,  # The last argument of `op`.
            "forward": functools.wraps(original)(forward),
            "__reduce_ex__": lambda *_: (rewrap, (module,)),
        }
        wrapper: torch.nn.Module = object.__new__(
            type(f"Fast{type(module).__name__}", (type(module),), members)
        )
        object.__setattr__(wrapper, "__dict__", vars(module))
        return wrapper

    def _members(self, module: Module) -> dict[str, Any]:
        def why_original(*args: Any, **kwargs: Any) -> str | None:
            """Why this call would run the original, or None if it would run the kernel."""
            return self.explain(module, args, kwargs)

        def uses_kernel(*args: Any, **kwargs: Any) -> bool:
            return self.explain(module, args, kwargs) is None

        return {"why_original": why_original, "uses_kernel": uses_kernel, "op": self.op}


def _recompile_limit_kept(source: str) -> Any:
    """The seed that calls `torch.compile` lowers this limit, which would stop the user's own compiling."""
    if "recompile_limit" not in source:
        return contextlib.nullcontext()
    return torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.recompile_limit)


def _with_wildcards(described: Any) -> Any:
    """A kernel that was verified without an attribute is right whatever its value."""
    if isinstance(described, tuple):
        return tuple(map(_with_wildcards, described))
    return ANY if described == UNREAD else described


def _follow(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = getattr(value, name, None)
    return value


def _holding(module: torch.nn.Module, weights: Sequence[Sequence[str]], tensors: Tensors) -> torch.nn.Module:
    """A shallow, unpatched copy of the module with these tensors. `copy.copy` is too slow for every call."""
    twin = _shallow(module)
    for (*path, name), tensor in zip(weights, tensors, strict=True):
        owner: Any = twin
        for step in path:
            owner = owner._modules[step]
        for table in (vars(owner), owner._parameters, owner._buffers):  # FSDP may keep it in two.
            if name in table:
                table[name] = tensor
    return twin


def _shallow(module: torch.nn.Module) -> torch.nn.Module:
    kind, fields = type(module), vars(module).copy()
    fields.pop("_compiled_call_impl", None)  # It is bound to the module itself.
    fields["_parameters"], fields["_buffers"] = fields["_parameters"].copy(), fields["_buffers"].copy()
    children = fields["_modules"].items()
    fields["_modules"] = {name: None if child is None else _shallow(child) for name, child in children}
    twin: torch.nn.Module = object.__new__(getattr(kind, "_unpatched", kind))
    object.__setattr__(twin, "__dict__", fields)
    return twin


def _guard_backward(result: Any) -> Any:
    outputs = [result]
    if not isinstance(result, torch.Tensor):
        flatten_result(result, outputs := [])
    for output in outputs:
        if output.grad_fn:
            output.grad_fn.register_prehook(_before_backward)
    return result


def _before_backward(cotangents: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    """A kernel's backward pass was verified on contiguous gradients, and to the first order only."""
    if torch.is_grad_enabled():
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    return tuple([None if each is None else aligned(each) for each in cotangents])
