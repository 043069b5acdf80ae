"""Functions and modules to generate kernels for."""

import torch
import torch.nn.functional as F
from torch import nn


def add_norm(x, residual, weight):
    total = x + residual
    return {"sum": total, "normed": F.layer_norm(total, x.shape[-1:], weight)}


def group_norm_off_centre(x, weight):
    return F.silu(F.group_norm(x.float() + 100, 2, weight))


def column_statistics(x):
    return x.square().mean(0), x.std(0)


def softmax_then_sum(x):
    return x.softmax(-1).sum(0), x.argmax(-1)


def normed_rotary(x, cos, sin):
    x = (x * x.square().mean(-1, keepdim=True).rsqrt()).transpose(1, 2)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def cross_entropy(logits, labels):
    return F.cross_entropy(logits, labels)


def by_size(x):
    doubled = x * torch.tensor(2.0)
    flat = doubled.view(-1)
    doubled += 1 / x.shape[0]
    return F.pad(flat, (1, 2)) if x.shape[0] > 8 else flat.cumsum(0)


block = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(6, 5), nn.GELU()).eval()


def writes_its_input(x):
    return x.add_(1)


def reads_a_value(x):
    return x * x.sum().item()


def only_multiplies(x):
    return x @ x
