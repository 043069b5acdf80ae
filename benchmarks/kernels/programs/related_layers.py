"""Layers for measuring `--learn-from`: the first three are learnt from, and the other four are not."""

import torch
import torch.nn.functional as F


def rms_norm(x, w):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w


def softmax(x, w):
    return (x * w).softmax(-1)


def gelu(x, w):
    return F.gelu(x + w, approximate="tanh")


def layer_norm(x, w):
    return F.layer_norm(x, x.shape[-1:], w).relu()


def log_softmax(x, w):
    return (x + w).log_softmax(-1)


def cosine(x, w):
    return (F.normalize(x, dim=-1) * F.normalize(w, dim=-1)).sum(-1)


def mish(x, w):
    return x * torch.tanh(F.softplus(x * w))
