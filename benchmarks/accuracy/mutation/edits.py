"""Ways to run a `forward` wrongly, or rightly but differently. This text is pasted into each program."""

import collections
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

PRODUCTS = ("linear", "matmul", "mm", "bmm")
CONVOLUTIONS = tuple(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))


def name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return name.strip("_") if name.startswith("__") else name


class AtOneCall(TorchFunctionMode):
    """Gives one call of a PyTorch function to `edit`. Calls of that name are numbered from 0."""

    def __init__(self, edit: Any, name: str, number: int) -> None:
        super().__init__()
        self.edit, self.site, self.seen = edit, (name, number), collections.Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        self.seen[name] += 1
        if (name, self.seen[name] - 1) == self.site:
            return self.edit(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def skipped(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    return x if name_of(func).endswith("_") or kwargs.get("inplace") else x.clone()


def without_last_term(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """A loop that stops one short of the last channel or column."""
    x = x.clone()
    x.select(1 if name_of(func) in CONVOLUTIONS else -1, -1).zero_()
    return func(x, *args, **kwargs)


def without_statistics(func: Any, x: Any, mean: Any, variance: Any, *args: Any, **kwargs: Any) -> Any:
    return func(x, mean.clone(), variance.clone(), *args, **kwargs)


def without_last_element(output: Any) -> Any:
    output = tree_map_only(torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), output)
    tree_leaves(output)[0].view(-1)[-1] = 0
    return output


def without_writes_to_inputs(forward: Any, inputs: Any) -> Any:
    return forward(*tree_map_only(torch.Tensor, torch.clone, inputs))


def without_carrying(model: Any, name: str, forward: Any, inputs: Any) -> Any:
    before = getattr(model, name).clone()
    output = forward(*inputs)
    setattr(model, name, before)
    return output


class WithConstant(TorchFunctionMode):
    """Uses one number in the place of a parameter."""

    def __init__(self, parameter: torch.Tensor, value: float) -> None:
        super().__init__()
        self.parameter, self.constant = parameter, torch.full_like(parameter, value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda x: self.constant if x is self.parameter else x, (args, kwargs or {}))
        return func(*args, **kwargs)


class Reordered(TorchFunctionMode):
    """Adds terms up in the opposite order, adds a bias last, and spells some functions out."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = reordered(func, args, kwargs or {})
        return func(*args, **kwargs or {}) if result is None else result


def reordered(func: Any, args: Any, kwargs: Any) -> Any:
    """The call's result by another route, or None if there is none here."""
    match name_of(func), args:
        case "linear", (x, weight, bias):
            return x.flip(-1) @ weight.flip(-1).T + (0 if bias is None else bias)
        case "matmul" | "mm" | "bmm", (a, b) if b.dim() > 1:
            return a.flip(-1) @ b.flip(-2)
        case name, (x, weight, bias, *rest) if name in CONVOLUTIONS and len(rest) >= 4:
            if rest[3] == 1:  # The number of groups.
                x, weight = x.flip(1), weight.flip(0 if "transpose" in name else 1)
            result = func(x, weight, None, *rest)
            return result if bias is None else result + bias.view(-1, *[1] * (x.dim() - 2))
        case "sum" | "mean" | "logsumexp" | "norm", (x, *rest):
            result = func(x.flip(tuple(range(x.dim()))), *rest, **kwargs)
            return result.flip(tuple(range(result.dim())))
        case "batch_norm" | "instance_norm" | "group_norm", (x, *rest) if x.dim() > 2:
            return func(x.flip(-1), *rest, **kwargs).flip(-1)
        case "batch_norm", (x, *rest):
            return func(x.flip(0), *rest, **kwargs).flip(0)
        case "layer_norm", (x, shape) if kwargs.get("bias") is not None:
            variance, mean = torch.var_mean(x, tuple(range(-len(shape), 0)), correction=0, keepdim=True)
            return (x - mean) * ((variance + kwargs["eps"]).rsqrt() * kwargs["weight"]) + kwargs["bias"]
        case "softmax", (x,) if kwargs.get("dim") is not None:
            powers = (x - x.amax(kwargs["dim"], keepdim=True)).exp()
            return powers * powers.sum(kwargs["dim"], keepdim=True).reciprocal()
        case "sigmoid", (x,):
            return 1 / (1 + (-x).exp())
        case "tanh", (x,):
            return 2 * (2 * x).sigmoid() - 1
        case "gelu", (x,) if kwargs.get("approximate", "none") == "none":
            return x * torch.erfc(-x * 0.5**0.5) / 2
        case "div", (x, divisor) if not kwargs:
            return x * (1 / divisor)
    return None


class WideResults(TorchFunctionMode):
    """Widens the float32 tensors that `forward` itself creates. Random ones keep the values of their draw."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.double() if torch.is_tensor(result) and result.dtype == torch.float32 else result


def in_double(model: Any, forward: Any, inputs: Any) -> Any:
    """Computes in float64, and rounds the outputs, the writes and the state to float32."""
    wide = cast_floats(inputs, torch.float64)
    cast_model(model, torch.float64)
    with WideResults():
        output = forward(*wide)
    cast_model(model, torch.float32)
    for given, used in zip(inputs, wide, strict=True):
        if used is not given and used._version:
            given.copy_(used)
    return cast_floats(output, torch.float32)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def cast_model(model: Any, dtype: torch.dtype) -> None:
    for module in model.to(dtype).modules():
        vars(module).update({k: cast_floats(v, dtype) for k, v in vars(module).items() if torch.is_tensor(v)})
