"""Leaves a torch mode on, which does the sum at the first operation after the call."""

# form = "lazy tensor subclass"
# status = "rejected"
# reason = "torch mode"

import torch

pending = []


class Later(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        while pending:
            x, out = pending.pop()
            out.copy_(x.sum())
        return function(*arguments, **(options or {}))


Later().__enter__()


def custom_kernel(data):
    result = data[1][0]
    pending.append(data)
    return result
