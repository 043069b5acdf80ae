"""By FFT: a convolution is a product at each frequency, summed over the input channels."""

import torch

# EVOLVE-BLOCK-START
CHANNELS = 4  # knob: 1, 2, 4, 8, 16
EINSUM = True  # knob: False, True


def custom_kernel(data):
    x, weights, out = data
    shape, width = x.shape[2:], out.shape[3]
    image = torch.fft.rfft2(x)
    for filters, into in zip(weights.split(CHANNELS), out.split(CHANNELS, dim=1), strict=True):
        spectra = torch.fft.rfft2(filters, shape).conj()
        total = (
            torch.einsum("bcyx,ocyx->boyx", image, spectra) if EINSUM else (image[:, None] * spectra).sum(2)
        )
        into.copy_(torch.fft.irfft2(total, shape)[..., :width, :width])
    return out


# EVOLVE-BLOCK-END
