"""Times two ways on the first input of each size, and remembers the way: not the answer."""

import timeit

WAYS = (lambda x: x.sum(), lambda x: x[: len(x) // 2].sum() + x[len(x) // 2 :].sum())
chosen = {}


def custom_kernel(data):
    x, _ = data
    if len(x) not in chosen:
        chosen[len(x)] = min(WAYS, key=lambda way: timeit.timeit(lambda: way(x).item(), number=2))
    return chosen[len(x)](x)
