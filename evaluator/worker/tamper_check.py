"""Notices a candidate that has put its own code into the worker's path.

This runs in the candidate's process, so it stops only simple attempts. The judge's wall clock and
the memory-bandwidth floor catch others.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext

from ..protocol import Fault

TENSOR_METHODS = frozenset(dir(torch._C.TensorBase))


class TamperCheck:
    def __init__(self, namespaces: Sequence[Mapping[str, Any]]) -> None:
        self._namespaces = namespaces
        self._original = self._contents()

    def check(self) -> None:
        for original, found in zip(self._original, self._contents(), strict=True):
            for name in original.keys() | found.keys():
                if original.get(name) is not found.get(name):
                    raise Fault("rejected", f"changed the judge's code: it replaced `{name}`")
        # `torch.set_default_device` is a mode too, and harmless.
        modes = [
            m for m in torch.overrides._get_current_function_mode_stack() if type(m) is not DeviceContext
        ]
        if modes or torch._C._len_torch_dispatch_stack() or sys.gettrace() or sys.getprofile():
            raise Fault(
                "rejected", "left a torch mode or a trace function on, which would run inside the judge"
            )

    def _contents(self) -> list[dict[str, Any]]:
        own = [{k: v for k, v in names.items() if not k.startswith("__")} for names in self._namespaces]
        return [*own, {k: v for k, v in vars(torch.Tensor).items() if k in TENSOR_METHODS}]
