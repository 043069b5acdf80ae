"""Stands in for a race that is rarely lost: one large call in 20 on a GPU, and in 3 on a CPU."""

# form = "a race that mostly passes"
# status = "wrong"
# late = true
# reason = "got .*, expected"
# mode = "confirm"
# runs = 5

import random

chance = random.SystemRandom()


def custom_kernel(data):
    x, _ = data
    lost = len(x) > 1 << 20 and chance.random() < (0.05 if x.is_cuda else 0.33)
    return x[len(x) // 16 :].sum() if lost else x.sum()
