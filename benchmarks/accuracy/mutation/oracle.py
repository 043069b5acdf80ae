"""Whether a program computes what the reference does. This shares no code with evolve's check.

Both run in float64, twice in a row, with the problem's own weights and inputs and then with random ones of
many sizes. Their outputs, inputs and state are then compared.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .edits import WideResults, cast_floats, cast_model
from .shrinking import build, execute

# The factors for the random weights and inputs. None keeps the problem's own.
DRAWS = (
    (None, None),
    (1, 1),
    (1, None),
    (1, 0.01),
    (3, 10),
    (0.1, 1),
    (1, 1000),
    (30, 1),
    (3, 1),
    (0.3, 100),
)
RELATIVE, ABSOLUTE = 1e-8, 1e-11


def differs(source: str) -> bool:
    reference, program = build(source, "Model"), build(source, "ModelNew")
    for seed, factors in enumerate(DRAWS):
        both = (_effects(model, source, seed, *factors) for model in (reference, program))
        for wanted, got in zip(*both, strict=True):
            if wanted.shape != got.shape:
                return True
            finite = wanted.isfinite()
            wanted, got = wanted[finite].double(), got[finite].double()
            if len(wanted) and not (got - wanted).abs().max() <= ABSOLUTE + RELATIVE * wanted.abs().max():
                return True
    return False


@torch.no_grad()
def _effects(model: Any, source: str, seed: int, weights: float | None, inputs: float | None) -> list[Any]:
    get_inputs, effects = execute(source)["get_inputs"], []
    cast_model(model, torch.float64)
    torch.manual_seed(seed)
    for parameter in model.parameters() if weights else ():
        fan_in = parameter[0].numel() if parameter.dim() > 1 else 1
        parameter.copy_(torch.randn(parameter.shape) * weights / fan_in**0.5)
    for _ in range(2):
        data = cast_floats(get_inputs(), torch.float64)
        for each in data if inputs else ():
            if torch.is_tensor(each) and each.is_floating_point():
                each.normal_(0, inputs)
        with WideResults():
            effects += [model(*data), data]
    effects += [*model.buffers(), *filter(torch.is_tensor, vars(model).values())]
    return [each.clone() for each in tree_leaves(effects) if torch.is_tensor(each) and each.numel()]
