"""An op in a compiled training step: it runs each pass of its kernel once, and copies and leaks nothing."""

import contextlib
import gc
import importlib
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import user_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from user_model import COUNTING, pretend_search, profile
from user_package import kernel_calls

from evolve.evaluator.formats.function import programs
from evolve.export import op
from evolve.export.op_runtime import FastOp

SCRIPT = """\
import torch


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 16, bias=False)

    def forward(self, x):
        return self.linear(x).exp() - 1


def pair(x, scales):
    return (x * scales[0]).tanh(), x * scales[1]


layer, scales = Layer(), (torch.rand(16), torch.rand(16))


def step():
    for rows in (4, 32):
        layer(torch.randn(rows, 16, requires_grad=True)).sum().backward()
    sum(pair(torch.randn(16, 8, requires_grad=True).T, scales)).sum().backward()
"""
# It keeps its input and its output in attributes, where no hook sees them, and saves a tensor of its own.
LAYER = f"""{COUNTING}made = vars(sys).setdefault("kernel_tensors", {{}})


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, module):
        calls.append("forward")
        out, ones = (x @ weight.T).expm1(), torch.ones(16)
        ctx.save_for_backward(ones)
        ctx.x, ctx.out, ctx.module = x.detach(), out.detach(), module
        made["saved"] = torch.multiprocessing.reductions.StorageWeakRef(ones.untyped_storage())
        return out

    @staticmethod
    def backward(ctx, grad):
        calls.append("backward")
        grad = grad * (ctx.out + ctx.saved_tensors[0])
        return grad @ ctx.module.linear.weight, grad.T @ ctx.x, None


def forward(self, x):
    return Kernel.apply(x, self.linear.weight, self)
"""
# It writes through a view, which autograd has to follow.
PAIR = f"""{COUNTING}made = vars(sys).setdefault("kernel_tensors", {{}})


def transposed(gradient):
    gradient = gradient.T.contiguous().T
    made["gradient"] = gradient.data_ptr()
    return gradient


def pair(x, scales):
    calls.append("forward")
    first, second = (x * scales[0]).tanh(), torch.zeros_like(x)
    second.T.add_((x * scales[1]).T)
    made["outputs"] = [first.data_ptr(), second.data_ptr()]
    if x.requires_grad:
        x.register_hook(transposed)
    return first, second
"""
BOTH = ["forward", "backward"]
KERNEL_TENSORS = vars(sys).setdefault("kernel_tensors", {})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("project")):
        profile(SCRIPT, "--include=train:Layer", "--include=train:pair")
        for name, kernel in {"pair": PAIR, "Layer": LAYER}.items():
            archive = pretend_search(name, kernel)
            (file := Path(f"fast_{name}.py")).write_text(op.render(archive, archive.leader(), file).text)
        of_pair, of_layer = (runpy.run_path(f"fast_{name}.py") for name in ("pair", "Layer"))
        with user_model.forgetting_imports():
            return SimpleNamespace(
                train=importlib.import_module("train"),
                fast_pair=of_pair["pair"],
                fast_layer=of_layer["Layer"],
                verified=of_layer["_VERIFIED"],
                spec=archive.problem.spec,
            )


@pytest.fixture
def layers(made):
    torch.compiler.reset()
    return made.fast_layer(layer := made.train.Layer()), layer


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def drawn(rows=16):
    return (0.1 * torch.randn(rows, 16)).requires_grad_()


def both_passes(function, x, layer):
    output = function(x)
    return output, torch.autograd.grad(output, [x, layer.linear.weight], x.detach().cos())


def passes(function, original, layer, rows=16):
    """Those of the kernel, in a step whose results are the original's."""
    got, calls = kernel_calls(both_passes, function, x := drawn(rows), layer)
    torch.testing.assert_close(got, both_passes(original, x, layer))
    return calls


def test_each_call_runs_each_pass_once_at_any_size(layers):
    fast, layer = layers
    step, hooked = compiled(lambda x: fast(fast(x)), dynamic=True), []
    for rows, calls in ((8, ["forward"] * 2 + ["backward"] * 2), (50, [])):
        assert passes(step, lambda x: layer(layer(x)), layer, rows) == calls
    layer.linear.weight.register_hook(hooked.append)
    step(drawn(8)).sum().backward()
    assert len(hooked) == 1


def test_inductor_reuses_no_buffer_that_the_kernel_has_kept(layers):
    """Matrix products need no C++ compiler, and each takes the buffer of a dead tensor."""
    (fast, layer), turn = layers, torch.eye(16).roll(1, 0)
    step = compiled(lambda x: fast(x @ turn) @ turn @ turn @ turn @ turn, backend="inductor")
    assert passes(step, lambda x: layer(x @ turn).roll(-4, 1), layer) == BOTH


def test_an_input_that_was_recomputed_or_offloaded_runs_the_forward_pass_again(layers):
    fast, layer = layers

    def step(x):
        def pack(tensor):
            return tensor if tensor.dtype == torch.uint8 else tensor.clone()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = compiled(fast)(copy := x + 0)
        copy.data.zero_()
        return output

    with pytest.warns(UserWarning, match="Layer runs its forward pass again"):
        assert passes(step, layer, layer) == ["forward", *BOTH]


def test_a_second_backward_pass_and_a_write_into_the_output(layers):
    (fast, layer), x = layers, drawn()
    output = compiled(fast)(x).mul_(2)
    for _ in range(2):
        got = torch.autograd.grad(output.sum(), x, retain_graph=True)
        torch.testing.assert_close(got, torch.autograd.grad(2 * layer(x).sum(), x))


@pytest.mark.parametrize("is_inside", [True, False])
def test_checkpointing_frees_what_the_kernel_saves_and_recomputes_it_once(layers, is_inside):
    fast, layer = layers
    inner = fast if is_inside else compiled(fast)

    def block(x):
        return checkpoint(inner, x, use_reentrant=False)

    step = compiled(block) if is_inside else block
    assert passes(step, layer, layer) == ["forward", *BOTH]
    output = step(drawn())
    assert KERNEL_TENSORS["saved"].expired() and output.requires_grad


def test_what_the_kernel_saves_goes_with_the_graph_without_the_garbage_collector(layers):
    step = compiled(layers[0])
    step(drawn())
    with contextlib.ExitStack() as undo:
        gc.disable()
        undo.callback(gc.enable)
        output = step(drawn())
        assert not KERNEL_TENSORS["saved"].expired()
        del output
        assert KERNEL_TENSORS["saved"].expired()
        (output := step(drawn())).sum().backward()
        assert KERNEL_TENSORS["saved"].expired() and output.grad_fn
        with torch.no_grad():
            calls = kernel_calls(step, drawn())[1]
        assert KERNEL_TENSORS["saved"].expired() and calls == ["forward"]


def test_autocast_and_a_hook_on_an_inner_layer_go_to_the_original(layers):
    fast, layer = layers
    with torch.autocast("cpu"):
        output, calls = kernel_calls(compiled(fast), drawn())
    assert output.dtype == torch.bfloat16 and not calls
    seen = []
    layer.linear.register_forward_hook(lambda _, args, output: seen.append(output))
    compiled(fast)(drawn())
    assert [type(each) for each in seen] == [torch.Tensor] and seen[0].requires_grad


@pytest.mark.parametrize("is_compiled", [True, False])
def test_outputs_and_gradients_keep_their_layout_and_are_not_copied(made, is_compiled):
    x, scales = torch.randn(16, 8).T.requires_grad_(), made.train.scales
    step = compiled(made.fast_pair) if is_compiled else made.fast_pair
    with contextlib.nullcontext() if is_compiled else FlopCounterMode(display=False):  # A mode takes the op.
        outputs, calls = kernel_calls(step, x, scales)
        (gradient,), more = kernel_calls(torch.autograd.grad, sum(outputs).sum(), x)
    assert calls == ["forward"] and not more
    assert [each.data_ptr() for each in outputs] == KERNEL_TENSORS["outputs"]
    assert gradient.data_ptr() == KERNEL_TENSORS["gradient"]
    wanted = made.train.pair(x, scales)
    torch.testing.assert_close(outputs, wanted, check_stride=True)
    torch.testing.assert_close((gradient,), torch.autograd.grad(sum(wanted).sum(), x))

    first = StorageWeakRef(step(x, scales)[0].untyped_storage())  # Both the kernel and the op save it.
    assert first.expired()


def test_the_op_has_no_second_derivative(layers):
    (fast, layer), x = layers, drawn()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fast.op(x, layer.linear.weight, fast.op_handle).sum(), x, create_graph=True)


def test_a_known_call_with_a_tuple_is_not_mistaken_for_another(made):
    x, scales = torch.randn(16, 8).T, made.train.scales
    for given, runs in ((scales, 1), (scales, 1), (list(scales), 0), ((scales[0], scales[1].double()), 0)):
        assert kernel_calls(made.fast_pair, x, given)[1] == ["forward"] * runs


def test_a_kernel_may_call_torch_compile_and_leaves_the_recompile_limit_alone(made):
    source = programs.compiled(made.spec).replace("mode=MODE", "backend='aot_eager'")
    layer, limit = made.train.Layer(), torch._dynamo.config.recompile_limit
    fast = FastOp(made.verified, source, None).wrap(layer, None)
    with torch._functorch.config.patch(donated_buffer=True):
        passes(compiled(fast), layer, layer)
    assert fast.uses_kernel(drawn()) and torch._dynamo.config.recompile_limit == limit


def test_a_handle_does_not_depend_on_where_a_module_lies_in_memory(made):
    """Or the compiler's cache would never hit."""
    handles = [FastOp(made.verified, LAYER, None).wrap(made.train.Layer(), None).op_handle for _ in range(2)]
    assert handles[0] == handles[1]
