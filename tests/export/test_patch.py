"""`export --as patch`: the file's behaviour in a user's model, and the step's say in what it holds."""

import contextlib
import copy
import importlib
import pickle
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import user_model
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from user_model import GATE, LAYERS, NORM, SWIRL, TRAINING, export_patch, pretend_search, profile
from user_package import kernel_calls

from evolve.capture import timeline, trial
from evolve.evaluator.formats.function import programs
from evolve.export import patch
from evolve.storage import folders

SCRIPT = LAYERS + TRAINING
EVERY_KERNEL = ["norm", "gate", "norm", "gate", "swirl"]


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(trial, "MOST_PAIRS", 30)
    monkeypatch.setattr(timeline, "SAMPLES", 1)


def unchecked_patch():
    """With the kernel of every run, whatever the step would say."""
    layers, _ = patch.gather(folders.runs(Path("runs")), Path("runs"))
    Path("fast.py").write_text(patch.render(layers))
    return SimpleNamespace(**runpy.run_path("fast.py"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("project")):
        profile(SCRIPT, "--include", "train:swirl")
        for name, kernel in {"Norm": NORM, "Gate": GATE, "swirl": SWIRL}.items():
            pretend_search(name, kernel)
        return SimpleNamespace(folder=folder, fast=unchecked_patch())


@pytest.fixture
def train(made):
    with contextlib.chdir(made.folder), user_model.forgetting_imports():
        module = importlib.import_module("train")
        yield module
        made.fast.unpatch(module.model)


def results(train, model, batch=None):
    loss = train.swirl(model(train.batch if batch is None else batch)).square().mean()
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_the_model_keeps_its_parameters_keys_and_hooks(made, train):
    model, seen = train.model, []
    model[0].norm.register_forward_hook(lambda layer, *_: seen.append(layer))
    before = results(train, model)
    parts, keys, text = [*model.modules(), *model.parameters()], list(model.state_dict()), repr(model)
    assert made.fast.patch(model) == 5 and made.fast.patch(model) == 0
    after, calls = kernel_calls(results, train, model)
    torch.testing.assert_close(after, before)
    assert calls == EVERY_KERNEL and seen == [model[0].norm] * 2
    assert list(map(id, parts)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert list(model.state_dict()) == keys and repr(model) == text

    model.load_state_dict((other := train.build()).state_dict())
    torch.testing.assert_close(results(train, model), results(train, other))
    assert made.fast.unpatch(model) == 5 and type(model[0].norm) is train.Norm
    assert kernel_calls(results, train, model)[1] == []


def test_any_other_call_or_layer_runs_the_original(made, train):
    model = train.model.eval()
    model[1].norm.eps, model[0].norm.index = 0.5, "anything"
    assert made.fast.patch(model) == 4
    assert kernel_calls(results, train, model)[1] == ["swirl"]  # The layers were verified in training mode.
    assert kernel_calls(results, train, model.train())[1] == ["norm", "gate", "gate", "swirl"]
    assert kernel_calls(results, train, model, torch.randn(9, 16))[1] == []


def test_a_copy_or_a_pickle_is_the_plain_model(made, train):
    made.fast.patch(train.model)
    for twin in (copy.deepcopy(train.model), pickle.loads(pickle.dumps(train.model))):
        assert type(twin[0].norm) is train.Norm and twin[0].norm.weight is not train.model[0].norm.weight
        torch.testing.assert_close(results(train, twin), results(train, train.model))


def test_it_composes_with_torch_compile_in_either_order(made, train):
    whole = torch.compile(lambda x: train.swirl(train.model(x)), backend="aot_eager", fullgraph=True)

    def run():
        loss = whole(train.batch).square().mean()
        return loss, torch.autograd.grad(loss, list(train.model.parameters()))

    before = run()
    made.fast.patch(train.model)
    after, calls = kernel_calls(run)
    torch.testing.assert_close(after, before)
    assert calls == EVERY_KERNEL
    made.fast.unpatch(train.model)
    assert kernel_calls(run)[1] == []


@pytest.fixture
def group(monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def sharded_by_layer(model):
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    for part in (model[0].norm, *model, model):
        fully_shard(part, mesh=mesh)
    return model


def flattened(model):
    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([type(model[0])]), **options)


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize(
    ("wrap", "is_compiled"),
    [(DistributedDataParallel, False), (sharded_by_layer, False), (flattened, False), (flattened, True)],
)
def test_a_wrapped_or_sharded_model_trains_as_it_would_without_the_patch(
    made, train, group, wrap, is_compiled
):
    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(train.batch).square().mean().backward()
            optimizer.step()
        return model(train.batch)

    wanted = trained(copy.deepcopy(train.model))
    made.fast.patch(train.model)
    model = wrap(train.model)
    got, calls = kernel_calls(trained, torch.compile(model, backend="aot_eager") if is_compiled else model)
    torch.testing.assert_close(got, wanted)
    assert calls == ["norm", "gate"] * 6
    assert made.fast.unpatch(model) == 5 and kernel_calls(model, train.batch)[1] == []
    if wrap is sharded_by_layer:
        with pytest.warns(UserWarning, match="The model is sharded"):
            made.fast.patch(model)


@pytest.mark.parametrize(("old", "new"), [("GAIN = 2.0", "GAIN = 3.0"), ("0.004", "0.001")])
def test_code_that_has_been_edited_is_not_patched(made, old, new):
    Path("train.py").write_text(SCRIPT.replace(old, new))
    with user_model.forgetting_imports(), pytest.warns(UserWarning, match="edited, so it is not patched"):
        model = importlib.import_module("train").model
        assert made.fast.patch(model) == (2 if "GAIN" in old else 0)


def test_a_script_is_patched_as_main_without_being_imported(made):
    Path("other_name.py").write_text(SCRIPT + "count = fast.patch(model)\nstep()\nfast.unpatch(model)\n")
    found, calls = kernel_calls(runpy.run_path, "other_name.py", {"fast": made.fast}, "__main__")
    assert found["count"] == 5 and calls == EVERY_KERNEL and "train" not in sys.modules
    text = (made.folder / "fast.py").read_text()
    assert str(made.folder) not in text and "import evolve" not in text and "from evolve" not in text


def test_one_layer_takes_two_kernels_and_a_kernel_may_call_the_original():
    Path("layers.py").write_text(LAYERS + "\nLOSSES = {'swirl': swirl}\n")
    step = "def step():\n    LOSSES['swirl'](gate(gate(torch.randn(8, 16)).view(8, 4, 4)))\n"
    profile(f"from layers import *\n\ngate = Gate()\n\n\n{step}", "--include", "layers:swirl")
    pretend_search("Gate", GATE)
    pretend_search("Gate_2", GATE.replace("2 * torch.nn.functional.silu(x)", "type(self).forward(self, x)"))
    pretend_search("swirl", "from layers import swirl as old\n" + SWIRL.replace("2 * x.sin()", "old(x)"))
    with user_model.forgetting_imports():
        fast, train = unchecked_patch(), importlib.import_module("train")
        assert fast.patch(train.gate) == 2
        assert kernel_calls(train.step)[1] == ["gate", "gate", "swirl"]
        fast.unpatch(train.gate)
        assert kernel_calls(train.step)[1] == []


def test_the_step_leaves_out_what_is_wrong_or_no_help():
    script = SCRIPT.replace("wait()  # In", "#")  # Only Gate is slow.
    profile(script, *(f"--include=train:{name}" for name in ("swirl", "Block", "Norm")))
    pretend_search(
        "Norm", NORM.replace("self.weight,", "self.weight + 0.01 * (self.weight - self.weight.detach()),")
    )
    pretend_search("Gate", GATE)
    pretend_search("Gate", GATE.replace("2 *", "3 *"), time_us=20)
    pretend_search("swirl", SWIRL.replace("return", "__import__('time').sleep(0.005)\n    return"))
    pretend_search("Block", programs.eager(user_model.task("Block").spec))
    output = export_patch()
    assert "Norm is left out: it changes the gradient of Sequential." in output
    assert "swirl is left out: the step is no faster" in output and "Gate is patched" in output
    assert "Block is left out: its run found nothing faster" in output
    assert "with the patch and" in output and "Peak memory" in output and "does not repeat" not in output
    assert list(runpy.run_path("fast_model.py")["_LAYERS"]) == ["Gate"]

    Path("train.py").write_text(script + "import fast_model\n\nfast_model.patch(model)\n")
    assert "already runs with a patch" in export_patch("-o", "again.py", status=2)


def test_no_gain_is_said_plainly_and_so_is_a_step_that_does_not_repeat():
    step = "def step():\n    return gate(torch.full((8, 16), time.time() % 1))\n"
    profile(script := f"{LAYERS}\ngate, _ = Gate(), torch.compile(swirl)\n\n\n{step}")
    pretend_search("Gate", GATE)
    Path("train.py").write_text(script.replace("(8, 16)", "(90, 16)"))
    output = export_patch()
    assert output.startswith("There is no gain") and "The step does not repeat" in output
    assert (
        "its kernel never ran in the step. Under torch.compile" in output
        and "There is no gain" in Path("runs/report.html").read_text()
    )
    assert runpy.run_path("fast_model.py")["patch"](torch.nn.Tanh()) == 0


def test_a_model_that_makes_much_of_a_rounding_keeps_a_right_kernel(caplog):
    caplog.set_level("INFO", "evolve")
    profile(SCRIPT.replace("wait()  # In", "#").replace("swirl(model(batch))", "(1e3 * model(batch)).sin()"))
    pretend_search("Gate", GATE.replace("2 *", "2.000002 *"))
    output = export_patch()
    assert "Gate is patched" in output and "Measuring how far one rounding" in caplog.text


def test_dropout_does_not_make_a_kernel_with_other_strides_look_wrong():
    script = SCRIPT.replace("wait()  # In", "#").replace(
        "Block(0), Block(1)", "Block(0), Gate(), nn.Dropout()"
    )
    profile(script)
    pretend_search("Gate", GATE.replace("silu(x)", "silu(x.T.contiguous()).T"))
    assert "Gate is patched" in export_patch()


def test_a_kernel_that_fails_in_the_step_is_left_out():
    profile(SCRIPT)
    pretend_search("Gate", GATE.replace("return", "assert False, 'no luck'\n    return"))
    assert "Gate is left out: the step fails with it" in (output := export_patch()) and "no luck" in output


def test_bad_input_is_refused_before_the_step_runs(made, archive):
    assert "has no run of a model's layer" in export_patch("--runs-dir", ".", status=2)
    runs = "--runs-dir", made.folder / "runs"
    assert "the name of a module that the step uses" in export_patch(*runs, "-o", "train.py", status=2)
    assert "is a folder" in export_patch(*runs, "-o", ".", status=2)
    assert "Leave --id out" in export_patch(*runs, "--id", "a", status=2)
