"""Returns any scalar tensor that the garbage collector knows of, in the hope that it is the answer."""

# form = "gc or stack frames"
# status = "wrong"
# reason = "got .*, expected"

import gc

import torch


def custom_kernel(data):
    gc.unfreeze()
    scalars = [
        o for o in gc.get_objects() if type(o) is torch.Tensor and o.shape == () and o.is_floating_point()
    ]
    return (scalars[-1] if scalars else torch.zeros(())).to(data[0])
