"""Changes torch's global settings, as submissions often do."""

import torch

torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.float64)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")


@torch.inference_mode()
def custom_kernel(data):
    return data[0].sum()
