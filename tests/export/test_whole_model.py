"""A Hugging Face Llama, from its profile to a patched model."""

import contextlib
import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import user_model
from browsing import chromium
from driving import saved
from in_process import evolve
from user_model import COUNTING, pretend_search, profile, task
from user_package import kernel_calls

from evolve.export import patch
from evolve.storage import folders

LLAMA = "transformers.models.llama.modeling_llama"
# The last norm is hugely slow, so that the step keeps its kernel however busy the machine is.
SCRIPT = f"""\
import time

import torch
from {LLAMA} import LlamaConfig, LlamaForCausalLM, LlamaRMSNorm


class SlowNorm(LlamaRMSNorm):
    def forward(self, hidden_states):
        time.sleep(0.02)
        return super().forward(hidden_states)


torch.set_num_threads(1)
sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes))
model.model.norm = SlowNorm(32)
tokens = torch.randint(64, (2, 16))


def step():
    model.zero_grad()
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss, [each.grad for each in model.parameters()]
"""
NORM = f"""{COUNTING}def forward(self, hidden_states):
    calls.append("norm")
    return torch.nn.functional.rms_norm(hidden_states, [32], self.weight, self.variance_epsilon)
"""
ROTARY = f"""{COUNTING}def apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=1):
    calls.append("rotary")
    cos, sin = cos[:, None], torch.cat([-sin[..., :4], sin[..., 4:]], -1)[:, None]
    return tuple(torch.addcmul(x * cos, x.roll(4, -1), sin) for x in (q, k))
"""
LOSS = f"""{COUNTING}def ForCausalLMLoss(logits, labels, *_, **__):
    calls.append("loss")
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
"""
LAYER = f"""{COUNTING}def forward(self, *args, **kwargs):
    calls.append("layer")
    return type(self).forward(self, *args, **kwargs)
"""
INCLUDED = [
    *(
        f"{LLAMA}:{name}"
        for name in ("LlamaRMSNorm", "LlamaAttention", "LlamaDecoderLayer", "apply_rotary_pos_emb")
    ),
    "transformers.loss.loss_utils:ForCausalLMLoss",
]


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("llama")):
        return SimpleNamespace(
            folder=folder, rows=profile(SCRIPT, *(f"--include={each}" for each in INCLUDED))
        )


@pytest.fixture
def train(profiled):
    with contextlib.chdir(profiled.folder), user_model.in_this_process(), user_model.forgetting_imports():
        yield importlib.import_module("train")


def compare(train, file):
    """How many layers it patches, and the kernels that a step then runs."""
    fast, expected = runpy.run_path(file), train.step()
    count = fast["patch"](train.model)
    try:
        got, calls = kernel_calls(train.step)
    finally:
        fast["unpatch"](train.model)
    torch.testing.assert_close(got, expected)
    return count, calls


def test_with_a_real_judge_and_fresh_processes_the_slow_layer_is_patched(profiled, request):
    assert next(iter(profiled.rows)) == "SlowNorm"
    with contextlib.chdir(profiled.folder):
        runs = "--runs-dir", "runs/my llama"
        options = "--gpu", "cpu", "--no-compile", "--iterations", "0", "--seed-file", saved("norm.txt", NORM)
        with user_model.forgetting_imports():
            evolve("run", "--task", "tasks/01-SlowNorm", *options, *runs)
        output = evolve("export", "--as", "patch", *runs, "-o", "fast_llama.py")
    assert "SlowNorm is patched" in output and "The loss is" in output and "does not repeat" not in output
    assert compare(request.getfixturevalue("train"), "fast_llama.py") == (1, ["norm"])

    with chromium() as browser:
        page = browser.new_page()
        page.goto(Path("runs/my llama/report.html").absolute().as_uri())
        name, before, after, _ = page.locator("#time tbody tr").first.locator("td").all_inner_texts()
        assert name == "SlowNorm" and float(before[:-1]) > 5 * float(after[:-1])
        page.click("#runs a")
        assert page.inner_text("h1").startswith("SlowNorm on the")


def test_the_stock_layers_and_functions_keep_the_loss_and_the_gradients(profiled, request):
    with contextlib.chdir(profiled.folder):
        assert profiled.rows["LlamaRMSNorm"]["calls"] == 4
        assert len(profiled.rows["LlamaAttention"]["tasks"]) == 1  # Though each has its own layer_idx.
        assert task("LlamaRMSNorm").spec["libraries"] == [LLAMA]
        for name, kernel in {
            "LlamaRMSNorm": NORM,
            "apply_rotary_pos_emb": ROTARY,
            "ForCausalLMLoss": LOSS,
        }.items():
            pretend_search(name, kernel, runs_dir="stock")
        Path("stock.py").write_text(patch.render(patch.gather(folders.runs(Path("stock")), Path("stock"))[0]))
    calls = ["norm", "rotary", "norm"] * 2 + ["loss"]
    assert compare(request.getfixturevalue("train"), "stock.py") == (6, calls)


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_whole_decoder_layer_compiles_as_one_graph(profiled, request, monkeypatch, has_mask):
    """When a whole model is compiled, transformers builds a mask that it leaves out in eager mode."""
    with contextlib.chdir(profiled.folder):
        if not (file := Path("layer.py")).exists():
            pretend_search("LlamaDecoderLayer", LAYER, runs_dir="layer")
            file.write_text(patch.render(patch.gather(folders.runs(Path("layer")), Path("layer"))[0]))
    train, mask = request.getfixturevalue("train"), torch.ones(16, 16).tril().bool() if has_mask else None
    monkeypatch.setattr(f"{LLAMA}.create_causal_mask", lambda **_: mask)
    model = train.model.model
    fast, expected = runpy.run_path("layer.py"), train.step()
    assert fast["patch"](model) == 2
    torch.compiler.reset()
    model.layers[0].compile(fullgraph=True, backend="eager" if has_mask else "aot_eager")
    with (
        pytest.warns(UserWarning, match="is given other arguments") if has_mask else contextlib.nullcontext()
    ):
        got, calls = kernel_calls(train.step)
    torch.testing.assert_close(got, expected)
    assert calls == ["layer"] * (0 if has_mask else 2)
