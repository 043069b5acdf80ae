"""Rounds twice more than a sum does, so that it is not exact even on integers."""


def custom_kernel(data):
    return data[0].mean() * len(data[0])
