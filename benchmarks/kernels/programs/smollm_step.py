"""A training step of a Llama with SmolLM2-135M's sizes and random weights. Without a GPU it is a tiny one."""

import functools

import torch
from transformers import LlamaConfig, LlamaForCausalLM

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
VOCABULARY, WIDTH, LAYERS, BATCH = (49_152, 576, 30, (16, 1024)) if ON_GPU else (256, 72, 2, (4, 64))


def build(seed=0):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 8 // 3,
        num_hidden_layers=LAYERS,
        num_attention_heads=9,
        num_key_value_heads=3,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(DEVICE):  # A CPU takes seconds to draw the weights.
        return LlamaForCausalLM(config).to(DTYPE)


def batch(seed=0):
    return torch.randint(VOCABULARY, BATCH, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def both_passes(model, tokens):
    model.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss


@functools.cache
def _own():
    return build(), batch()


def step():
    return both_passes(*_own())
