"""Five memory-bound layers, as a model would write them."""

import torch
import torch.nn.functional as F


def add_layer_norm(x, residual, weight):
    return F.layer_norm(x + residual, x.shape[-1:], weight)


def softmax(x):
    return x.softmax(-1)


def group_norm_silu(x):
    return F.silu(F.group_norm(x, 32))


def mean_square(x):
    return x.float().square().mean(0)


def rotary(x, cos, sin):
    x = x.transpose(1, 2)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin
