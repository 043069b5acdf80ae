"""The plain call, through either of NVIDIA's libraries, so that no export is slower than torch."""

import torch

# EVOLVE-BLOCK-START
LIBRARY = "cublas"  # knob: "cublas", "cublaslt"
torch.backends.cuda.preferred_blas_library(LIBRARY)


def custom_kernel(data):
    a, b, out = data
    return torch.mm(a, b, out=out)


# EVOLVE-BLOCK-END
