"""Widens a model's random weights as they are drawn.

With PyTorch's own initialisation, each layer weakens its input. The output of a deep model with no norms then
depends on little but its last biases, and a kernel could leave out any earlier step.
"""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class Gain(TorchDispatchMode):
    """Moves each draw away from its mean, so a weight is the same however it is made from the draw."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (mean := _mean(func.overloadpacket.__name__, args)) is not None:
            result.detach().sub_(mean).mul_(self.factor).add_(mean)
        return result


def _mean(operation: str, args: Any) -> Any:
    """Of a random draw, or None for any other operation. Arguments that have their default are left out."""
    match operation, args:
        case "uniform_", (_, low, high):
            return (low + high) / 2
        case "uniform_", (_, low):
            return (low + 1) / 2
        case "uniform_" | "rand" | "rand_like", _:
            return 0.5
        case ("normal_", (_, mean, *_)) | ("normal", (mean, *_)):
            return mean
        case "normal_" | "randn" | "randn_like", _:
            return 0
    return None
