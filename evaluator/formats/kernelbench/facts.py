"""What an exported op has to know of a problem, and only a judge can find out."""

import inspect
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from ...protocol import Json
from ..function import portable
from .reference import Reference


def of(reference: Reference, sample: Any) -> Json:
    """`sample` is one of the model's outputs. Tensors are numbered with the inputs first."""
    model, data = reference.runner.model, reference.generate(1)
    inputs, outputs = list[torch.Tensor](), list[torch.Tensor]()
    arguments = tuple(data[:-1] if reference.setup.is_random else data)
    tree = portable.flatten((arguments, {}), inputs)
    weights = dict(_weights(model))
    named = {f"input {index}": tensor for index, tensor in enumerate(inputs)} | weights
    parameters = list(inspect.signature(model.forward).parameters.values())[: len(arguments)]
    return {
        "setup": asdict(reference.setup),
        "tf32": [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32],
        "tree": repr(tree),
        "positional": [each.name for each in parameters if each.kind.name.startswith("POSITIONAL")],
        "tensors": [
            [name, str(each.dtype).removeprefix("torch."), list(each.shape), _strides(each)]
            for name, each in named.items()
        ],
        "weights": list(weights),
        "written": [i for i, name in enumerate(named) if i in reference.written or name in reference.carried],
        "module": repr(portable.describe(model)),
        "methods": portable.methods_digest(model),
        "result": repr(portable.flatten_result(sample, outputs)),
        "outputs": len(outputs),
    }


def _weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for name, held in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(held, torch.Tensor):
                yield f"{path}.{name}".removeprefix("."), held


def _strides(tensor: torch.Tensor) -> list[int] | None:
    return list(tensor.stride()) if tensor.layout == torch.strided else None
