"""Waits for the device in the middle of the call."""


def custom_kernel(data):
    x, out = data
    return out.fill_(x.sum().item())[0]
